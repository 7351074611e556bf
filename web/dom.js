// Children that are strings become text nodes, so nothing that passes through here can become markup.

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export function element(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export function button(label, title, onClick) {
  const node = element("button", { type: "button", title }, label);
  node.addEventListener("click", onClick);
  return node;
}

/** A box that is drawn again only when its data differs, so that a tooltip or a selection outlasts an update. */
export class Part {
  #shown;

  constructor(className, draw) {
    this.root = element("div", { class: className });
    this.draw = draw;
  }

  show(data) {
    const key = JSON.stringify(data);
    if (key !== this.#shown) this.root.replaceChildren(...this.draw(data));
    this.#shown = key;
  }
}
