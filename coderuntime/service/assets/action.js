// Something that a person asks of the server, one request at a time. Its refusal stays until they try again.
import { connection, NoAnswer } from "./client.js";
import { el, redraw } from "./dom.js";
import { rests } from "./steady.js";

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

  // `decides` names what the button decides on, if it does. A disabled button would lose the focus.
  // `detail` is 0 for a key, and 2 for the second half of a double click, which could hit the next request.
  button(kind, label, act, decides) {
    const onClick = ({ detail }) => detail > (rests(decides) ? 0 : 1) || act();
    const props = { type: "button", "aria-disabled": this.busy || rests(decides), "data-decides": decides };
    return el(kind, { ...props, onClick }, label);
  }

  problem() {
    if (!this.error) return null;
    const back = this.error instanceof NoAnswer && connection.regainedAt > this.error.at;
    return back
      ? el("p.dim", { role: "status" }, "The connection is back. You can try again.")
      : el("p.error", { role: "alert" }, this.error.message);
  }
}
