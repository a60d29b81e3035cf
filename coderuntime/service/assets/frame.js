// A task's audit report, or the preview of a file. Neither shares this page's origin, and so its tokens.
// A preview runs no script, and the report runs only its own. It loads again only when a person asks.
import { Action } from "./action.js";
import { post } from "./client.js";
import { Component, el } from "./dom.js";

export class Frame extends Component {
  #loading = new Action();
  #url = null;

  componentDidMount() {
    this.#load();
  }

  #load() {
    const { taskId, path, place } = this.props;
    this.#loading.run(async () => {
      this.#url = null;
      const { url } = await post(`/tasks/${taskId}/views`, { path });
      this.#url = place ? `${url}#${place}` : url;
    });
  }

  render({ path, caption }) {
    const kind = path
      ? { class: "preview", sandbox: "", title: `Preview of ${path}` }
      : { class: "report", sandbox: "allow-scripts", title: "Audit report" };
    return el(
      "div.frame",
      this.#loading.problem(),
      this.#url && el("iframe", { ...kind, src: this.#url }),
      el(
        "p.actions.dim",
        caption,
        this.#loading.button("button.quiet.end", "Reload", () => this.#load()),
      ),
    );
  }
}
