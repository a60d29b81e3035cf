// A chart. It takes a token to fetch, which an <img> can't send.
import { Action } from "./action.js";
import { send } from "./client.js";
import { Component, el } from "./dom.js";

function dataAddress(blob) {
  return new Promise((resolve) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result) });
    reader.readAsDataURL(blob);
  });
}

export class Picture extends Component {
  #loading = new Action();
  #address = null;

  componentDidMount() {
    this.#load();
  }

  #load() {
    this.#loading.run(
      async () => (this.#address = await dataAddress(await (await send("GET", this.props.path)).blob())),
    );
  }

  render() {
    if (this.#address) return el("img.picture", { src: this.#address, alt: "A picture that the task drew" });
    if (!this.#loading.error) return el("p.dim", "Loading…");
    return el(
      "div.actions",
      this.#loading.problem(),
      this.#loading.button("button", "Try again", () => this.#load()),
    );
  }
}
