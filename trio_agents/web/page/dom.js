// Both pages are functions of their state: `h` describes elements, and `patch` makes the document
// match. Text only ever becomes text nodes, and the pages' policy forbids parsing any as HTML.

const SVG = "http://www.w3.org/2000/svg";
const SVG_TAGS = new Set(["svg", "path"]);

// A child that is false or null keeps its place, so its siblings keep their elements.
export const h = (tag, props, ...children) => ({ tag, props: props ?? {}, children: children.flat(2) });

const shown = new WeakMap();

export function patch(parent, children) {
  const old = shown.get(parent) ?? new Map();
  const next = new Map();
  children.forEach((child, at) => {
    if (!child) return;
    const key = child.props?.key ?? at;
    next.set(key, update(old.get(key), child));
  });
  for (const [key, { node }] of old) if (next.get(key)?.node !== node) node.remove();
  let cursor = parent.firstChild;
  for (const { node } of next.values()) {
    if (node === cursor) cursor = cursor.nextSibling;
    else parent.insertBefore(node, cursor);
  }
  shown.set(parent, next);
}

function update(old, child) {
  if (old?.child === child) return old;
  if (typeof child === "string") {
    if (typeof old?.child !== "string") return { child, node: document.createTextNode(child) };
    // Appending keeps what the reader has selected.
    if (child.startsWith(old.child)) old.node.appendData(child.slice(old.child.length));
    else old.node.data = child;
    return { child, node: old.node };
  }
  const { tag, props } = child;
  const isNew = old?.child.tag !== tag;
  const create = () => (SVG_TAGS.has(tag) ? document.createElementNS(SVG, tag) : document.createElement(tag));
  const node = isNew ? create() : old.node;
  const before = isNew ? {} : old.child.props;
  for (const name in { ...before, ...props }) {
    if (props[name] !== before[name]) setProperty(node, name, props[name]);
  }
  patch(node, child.children);
  if (isNew && props.created) queueMicrotask(() => props.created(node));
  return { child, node };
}

function setProperty(node, name, value) {
  if (name === "key" || name === "created") return;
  if (name.startsWith("on")) node[name] = value;
  else if (value === false || value == null) node.removeAttribute(name);
  else node.setAttribute(name, value === true ? "" : value);
}

export const $ = (id) => document.getElementById(id);

// Calls `draw` at most once a frame, and leaves the page four times as long as the last draw took.
export function scheduler(draw) {
  let isDue = false;
  let restUntil = 0;
  const run = () => {
    const began = performance.now();
    isDue = false;
    draw();
    restUntil = began + 5 * (performance.now() - began);
  };
  return () => {
    if (isDue) return;
    isDue = true;
    const rest = restUntil - performance.now();
    if (document.hidden) setTimeout(run); // It gets no frames, but its title is seen.
    else if (rest > 8) setTimeout(requestAnimationFrame, rest, run);
    else requestAnimationFrame(run);
  };
}
