// Makes elements. Whatever comes from the server goes in as text nodes, never as markup.

export const byId = id => document.getElementById(id);

export function html(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Touches only the children that differ, since replacing one drops a selection in it or closes its menu. */
export function setChildren(parent, children) {
  const old = [...parent.children];
  for (const [index, child] of children.entries()) {
    if (!old[index]) parent.append(child);
    else if (!old[index].isEqualNode(child)) old[index].replaceWith(child);
  }
  for (const extra of old.slice(children.length)) extra.remove();
}

/** Leaves an unchanged text alone, so that a screen reader does not announce it again. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
