// The page round the screens: the header, the list of tasks, and the screen that the address names.
import { anyone, callers, connection, get, signIn } from "./client.js";
import { Compose } from "./compose.js";
import { el, focus, h, mount, redraw } from "./dom.js";
import { Findings } from "./findings.js";
import { TaskList } from "./list.js";
import { empty, title } from "./parts.js";
import { Poll } from "./poll.js";
import { route } from "./route.js";
import { askForToken, refusedToken, SignIn } from "./sign-in.js";
import { TaskView } from "./task.js";
import { Waiting } from "./waiting.js";

const NAMES = { waiting: "Waiting", new: "New task", tasks: "Tasks", findings: "Findings" };
const waiting = new Poll(async () =>
  callers.approver ? (await get("/tasks?waiting=true&limit=1")).total : 0,
);
let place = null;

function setTitle(name) {
  const text = `${waiting.value ? `(${waiting.value}) ` : ""}${name} · coderuntime`;
  if (document.title !== text) document.title = text;
}

function header() {
  const link = (screen, extra) =>
    el(
      "a",
      {
        href: `#/${screen}`,
        class: `to-${screen}`,
        "aria-current": screen === place.screen ? "page" : null,
      },
      NAMES[screen],
      extra,
    );
  return el(
    "header",
    el(
      "span.brand",
      el("img", { src: "/assets/icon.svg", alt: "", width: 22, height: 22 }),
      el("span", "coderuntime"),
    ),
    anyone() &&
      el(
        "nav.tabs",
        { "aria-label": "Screens" },
        callers.approver &&
          link(
            "waiting",
            el(
              "span",
              { "aria-live": "polite" },
              waiting.value > 0 && el("span.pill.warn", ` ${waiting.value}`),
            ),
          ),
        callers.client && link("new"),
        link("tasks"),
        link("findings"),
      ),
    el(
      "p.who",
      Object.values(callers).map(
        (caller) =>
          caller &&
          el("span.label", caller.name === caller.role ? caller.role : `${caller.role} ${caller.name}`),
      ),
    ),
    el("button", { type: "button", onClick: askForToken }, "Tokens"),
    el(
      "div.offline",
      { role: "status" },
      connection.lost ? el("p.notice", "No connection. Retrying…") : anyone() && refusedToken(),
    ),
  );
}

function screen({ screen, id, tab, place }) {
  if (id) return h(TaskView, { key: id, id, tab, place, setTitle });
  setTitle(NAMES[screen]);
  if (screen === "tasks") return el("section", title("Tasks"), empty("Choose a task from the list."));
  return h({ waiting: Waiting, new: Compose, findings: Findings }[screen]);
}

// A token that stops working leaves the screen as it was, behind the dialog.
function page() {
  if (anyone()) place = route();
  return [
    header(),
    el("main", { class: place?.screen === "tasks" && !place.id && "only-list" }, place && screen(place)),
    place && h(TaskList, { current: place.id }),
    h(SignIn, { onLostFocus: focusScreen }),
  ];
}

function focusScreen() {
  focus(place.screen === "new" && callers.client ? "text" : "title", { preventScroll: true });
}

addEventListener("hashchange", async () => {
  const before = place;
  await redraw();
  if (!place || (place.screen === before.screen && place.id === before.id)) return;
  document.querySelector("main").scrollTop = 0;
  focusScreen();
  waiting.refresh();
});

mount(page, document.getElementById("page"));
if (place) focusScreen();
// The server may have restarted with other tokens, or with a model.
for (const caller of Object.values(callers)) if (caller) signIn(caller.token).catch(() => {});
