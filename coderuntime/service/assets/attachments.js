// The files that go with the next task. Each is uploaded as soon as it is chosen.
import { send, upload } from "./client.js";
import { el, focus, redraw } from "./dom.js";
import { kept } from "./kept.js";
import { count, size } from "./parts.js";

const saved = kept("attachments", { uploaded: [] });
let files = saved.uploaded.map((file) => ({ ...file, key: file.id }));

function changed() {
  saved.uploaded = files.filter((file) => file.id).map(({ id, name, size }) => ({ id, name, size }));
  redraw();
}

// A browser tells nothing of a refusal that comes while it is still sending, so the limits are checked first.
function pastLimit(file, limits) {
  const others = files.filter((each) => !each.error);
  const bytes = others.reduce((sum, each) => sum + each.size, file.size);
  if (file.size > limits.file_bytes) return `A file may have up to ${size(limits.file_bytes)}.`;
  if (others.length >= limits.task_files) return `A task may have up to ${count(limits.task_files, "file")}.`;
  if (bytes > limits.task_bytes) return `A task's files may have up to ${size(limits.task_bytes)} together.`;
  if (others.some((each) => each.name === file.name)) return "A file of this name is already attached.";
  return null;
}

export function attach(chosen, limits) {
  for (const file of chosen) {
    const entry = {
      key: Symbol(),
      name: file.name,
      size: file.size,
      sent: 0,
      error: pastLimit(file, limits),
    };
    files = [...files.filter((each) => !(each.error && each.name === file.name)), entry];
    if (entry.error) continue;
    const onProgress = (sent) => {
      entry.sent = sent;
      redraw();
    };
    entry.stop = new AbortController();
    entry.done = upload(file, entry.stop.signal, onProgress)
      .then(
        (reply) => (entry.id = reply.upload_id),
        (error) => (entry.error = error.message),
      )
      .then(changed);
  }
}

function remove(file) {
  file.stop?.abort();
  files = files.filter((each) => each !== file);
  // If this fails, the upload expires.
  if (file.id) send("DELETE", `/uploads/${file.id}`, { role: "client" }).catch(() => {});
  changed();
  focus("attach");
}

// Waits for those that are still on their way.
export async function uploadIds() {
  while (files.some((file) => !file.id && !file.error)) await Promise.all(files.map((file) => file.done));
  const failed = files.find((file) => file.error);
  if (failed) throw new Error(`${failed.name} was not uploaded. Remove it, or attach it again.`);
  return files.map((file) => file.id);
}

export function forgetUsed(ids) {
  files = files.filter((file) => !ids.includes(file.id));
  changed();
}

export function attachButton(limits) {
  const onChange = ({ target }) => {
    attach(target.files, limits);
    target.value = "";
  };
  return el(
    "label.button",
    "Attach files",
    el("input.unseen", { id: "attach", type: "file", multiple: true, onChange }),
  );
}

export function attachments() {
  return (
    files.length > 0 &&
    el(
      "ul.attachments",
      { "aria-label": "Attached files" },
      files.map((file) =>
        el(
          "li",
          { key: file.key },
          el("code", file.name),
          file.error
            ? el("span.error", { role: "alert" }, file.error)
            : el("progress", {
                "aria-label": `Upload of ${file.name}`,
                max: file.size || 1,
                value: file.id ? file.size || 1 : file.sent,
              }),
          el(
            "span.dim",
            file.id || file.error ? size(file.size) : `${size(file.sent)} of ${size(file.size)}`,
          ),
          el(
            "button.quiet",
            { type: "button", "aria-label": `Remove ${file.name}`, onClick: () => remove(file) },
            "Remove",
          ),
        ),
      ),
    )
  );
}
