// Which screen the address names: #/new, #/waiting, #/findings, #/tasks, or #/tasks/ID/TAB/PLACE.
import { callers } from "./client.js";

const SCREENS = /^#\/(new|waiting|findings|tasks)(?:\/([\w-]+)(?:\/(\w+)(?:\/(.+))?)?)?$/;
const WEBHOOK_LINK = /^#task=([\w-]+)$/;

export const taskLink = (id, ...rest) => ["#/tasks", id, ...rest].join("/");

// Call it once someone has signed in. Any other address is replaced, so a further token changes no screen.
export function route() {
  if (!SCREENS.test(location.hash)) {
    const id = location.hash.match(WEBHOOK_LINK)?.[1];
    history.replaceState(null, "", id ? taskLink(id) : callers.approver ? "#/waiting" : "#/new");
  }
  const [, screen, id, tab, place] = location.hash.match(SCREENS);
  return { screen, id: screen === "tasks" ? id : undefined, tab, place };
}
