// The requests that a screen has shown, and their answers. A request stays once it is answered, so that
// nothing moves under the pointer, and a reason or a refusal is not lost.
import { Action } from "./action.js";
import { callers, post } from "./client.js";
import { Poll } from "./poll.js";

const MOST_AT_ONCE = 200;

export class Approvals {
  #byId = new Map();

  // Call it with each new state of a task.
  take(task) {
    const pending = new Map(task.waits_for === "approval" ? task.pending.map((each) => [each.id, each]) : []);
    const known = this.of(task);
    for (const asked of known) asked.waits = pending.has(asked.request.id) && !asked.answer;
    // The requests of one pause are a round.
    const round = known.length;
    for (const [id, request] of pending) {
      if (this.#byId.has(id)) continue;
      const answering = { reason: "", chosen: false, answer: null, action: new Action() };
      this.#byId.set(id, { taskId: task.task_id, request, round, waits: true, ...answering });
    }
  }

  // For a task that has left the screen.
  drop(task) {
    for (const { request } of this.of(task)) this.#byId.delete(request.id);
  }

  of(task) {
    return [...this.#byId.values()].filter((asked) => asked.taskId === task.task_id);
  }

  get waiting() {
    return [...this.#byId.values()].filter((asked) => asked.waits);
  }
}

// Each answer names its own request. One with no reason of its own gets `sharedReason`.
// Resolves to those that the server refused, each of which then shows why.
export async function send(requests, approved, sharedReason = "") {
  const refused = [];
  for (let start = 0; start < requests.length; start += MOST_AT_ONCE) {
    const batch = requests.slice(start, start + MOST_AT_ONCE);
    const answers = batch.map(({ taskId, request, reason }) => ({
      task_id: taskId,
      request_id: request.id,
      approved,
      reason: reason || sharedReason,
    }));
    const { results } = await post("/approvals", { answers }, { role: "approver" });
    for (const [index, asked] of batch.entries()) {
      const { status, detail } = results[index];
      asked.chosen = false;
      asked.action.error = status === 200 ? null : new Error(detail);
      if (asked.action.error) refused.push(asked);
      else
        Object.assign(asked, {
          waits: false,
          reason: "",
          answer: { ...answers[index], by: callers.approver.name },
        });
    }
  }
  Poll.refreshAll();
  return refused;
}
