// The files that a task wrote, to preview and to download.
import { Action } from "./action.js";
import { get, post } from "./client.js";
import { Component, el, h } from "./dom.js";
import { Frame } from "./frame.js";
import { empty, loading, pill, standing } from "./parts.js";
import { Poll } from "./poll.js";

async function download(taskId, path) {
  const { url } = await post(`/tasks/${taskId}/views`, { path, download: true });
  Object.assign(document.createElement("a"), { href: url, download: "" }).click();
}

export class Files extends Component {
  #downloading = new Action();
  #chosen = null;
  #list = new Poll(
    async () => {
      const { task_id, finished_at } = this.props.task;
      return { ...(await get(`/tasks/${task_id}/files`)), whole: finished_at !== null };
    },
    (list) => list.whole,
  );

  componentWillUnmount() {
    this.#list.stop();
  }

  #row({ path, previewable, staged, uploaded }) {
    const { task } = this.props;
    return el(
      "li",
      { key: path },
      previewable
        ? el(
            "button.quiet.name",
            { type: "button", "aria-pressed": path === this.#chosen, onClick: () => (this.#chosen = path) },
            path,
          )
        : el("span.name", path),
      uploaded && pill("uploaded"),
      staged && pill(standing(task) ?? "staged"),
      this.#downloading.button("button.quiet.end", ["Download", el("span.unseen", ` ${path}`)], () =>
        this.#downloading.run(() => download(task.task_id, path)),
      ),
    );
  }

  render({ task }) {
    const files = this.#list.value?.files;
    if (!files) return loading(this.#list);
    if (!files.length) return empty("The task has written no files.");
    const shown = files.filter((file) => file.previewable);
    const path = (this.#chosen ??= (shown.find((file) => !file.uploaded) ?? shown[0])?.path);
    const caption = "As the task wrote it, with scripts and the network off.";
    return el(
      "div",
      el(
        "ul.files",
        { "aria-label": "Files" },
        files.map((file) => this.#row(file)),
      ),
      this.#downloading.problem(),
      path && h(Frame, { key: path, taskId: task.task_id, path, caption }),
    );
  }
}
