// The dialog that takes a token. It is open while nobody is signed in, and when a token is asked for.
import { Action } from "./action.js";
import { anyone, callers, connection, signIn, signOut } from "./client.js";
import { Component, createRef, el, redraw } from "./dom.js";
import { Poll } from "./poll.js";

let asked = false;

export function askForToken() {
  asked = true;
  redraw();
}

// For a button that only an approver may press: anyone else is asked for a token.
export const asApprover = (act) => () => (callers.approver ? act() : askForToken());

export const signature = () =>
  el("span.dim", callers.approver ? `as ${callers.approver.name}` : "needs an approver's token");

export const refusedToken = () =>
  connection.refusedRole &&
  el(
    "p.notice",
    `The server no longer takes this tab's ${connection.refusedRole} token. It may have restarted.`,
  );

export class SignIn extends Component {
  #action = new Action();
  #dialog = createRef();

  componentDidMount() {
    this.componentDidUpdate();
  }

  componentDidUpdate() {
    const dialog = this.#dialog.current;
    const wanted = asked || !anyone();
    if (wanted === dialog.open) return;
    if (wanted) return dialog.showModal();
    dialog.close();
    const { activeElement } = document;
    if (activeElement === document.body || dialog.contains(activeElement)) this.props.onLostFocus();
  }

  #dismiss() {
    asked = false;
    connection.refusedRole = this.#action.error = null;
  }

  #submit(event) {
    event.preventDefault();
    const form = event.target;
    this.#action.run(async () => {
      await signIn(form.elements.token.value.trim());
      form.reset();
      this.#dismiss();
      Poll.refreshAll();
    });
  }

  render() {
    const onCancel = (event) => {
      event.preventDefault();
      this.#dismiss();
    };
    return el(
      "dialog",
      { "aria-labelledby": "sign-in", ref: this.#dialog, onCancel, onClose: redraw },
      el(
        "form",
        { onSubmit: (event) => this.#submit(event) },
        el("h2", { id: "sign-in" }, "Sign in"),
        refusedToken(),
        el(
          "p.dim",
          "A client's token starts tasks. An approver's token answers requests and applies " +
            "staged changes. This tab keeps one of each until it closes.",
        ),
        el("label", { for: "token" }, "Token"),
        el("input", { id: "token", type: "password", required: true, autocomplete: "off" }),
        this.#action.problem(),
        el(
          "div.actions",
          el("button.primary", "Sign in"),
          anyone() && el("button", { type: "button", onClick: () => this.#dismiss() }, "Close"),
          anyone() && el("button.end", { type: "button", onClick: signOut }, "Sign out"),
        ),
      ),
    );
  }
}
