// Something that a person asks of the server, one request at a time. Its refusal stays until they try again.
import { connection, NoAnswer } from "./client.js";
import { el, redraw } from "./dom.js";

export class Action {
  busy = false;
  error = null;

  async run(act) {
    if (this.busy) return;
    this.busy = true;
    this.error = null;
    try {
      await act();
    } catch (error) {
      this.error = error;
    }
    this.busy = false;
    await redraw();
  }

  // The second half of a double click could land on the next request. A disabled button would lose the focus.
  button(kind, label, onClick) {
    return el(
      kind,
      { type: "button", "aria-disabled": this.busy, onClick: (event) => event.detail > 1 || onClick() },
      label,
    );
  }

  problem() {
    if (!this.error) return null;
    const back = this.error instanceof NoAnswer && connection.regainedAt > this.error.at;
    return back
      ? el("p.dim", { role: "status" }, "The connection is back. You can try again.")
      : el("p.error", { role: "alert" }, this.error.message);
  }
}
