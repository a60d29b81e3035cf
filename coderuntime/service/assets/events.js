// A task's server-sent events. EventSource can't send a token, so they are read by fetch.
import { send } from "./client.js";

export const RETRY_MS = 1000;
const FINAL = ["done", "failed", "cancelled"];

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// A browser has six connections to a server for all of its tabs, so a hidden tab must not hold one.
async function whileVisible() {
  const change = () =>
    new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  if (document.hidden) await change();
  const hidden = new AbortController();
  change().then(() => hidden.abort());
  return hidden.signal;
}

// Goes on from the last event after any failure, since a server may come back, or a person sign in again.
export async function follow(taskId, signal, hear) {
  let last = "0";
  while (!signal.aborted) {
    try {
      const options = {
        signal: AbortSignal.any([signal, await whileVisible()]),
        headers: { "Last-Event-ID": last },
      };
      const response = await send("GET", `/tasks/${taskId}/events`, options);
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let rest = "", part; !(part = await reader.read()).done;) {
        const blocks = (rest + part.value).split("\n\n");
        rest = blocks.pop();
        for (const text of blocks) {
          const fields = Object.fromEntries(text.split("\n").map((line) => line.split(/: (.*)/s, 2)));
          if (!fields.event) continue;
          last = fields.id ?? last;
          hear(fields.event);
          if (fields.event === "status" && FINAL.includes(JSON.parse(fields.data).status)) return;
        }
      }
    } catch {
      // The header says that the connection is lost, or the task says why it can't be read.
    }
    await pause(RETRY_MS);
  }
}
