// Gradio runs this once, with the page as `element`. The server draws everything; this only carries requests to it.
//
//   data-action   on a form or a button: what to call, with the form's fields and with the JSON in data-with
//   data-live     around fields: send their form whenever one changes
//   data-result   on a form: the id of what a failure makes stale
//   data-keep     on a form: keep its fields when its tab is drawn again, or the page is reloaded
//   data-set      on a button: values to put into the form that data-form selects, which is then sent
//   data-later    on anything: an action to call once its tab is seen
//   data-stays    on what that action fills: it keeps its old content until then
//   data-key      on a control: the key that presses it
//   data-show     on a button: the data-pane to show in its data-panes
//
// Text fields hold plain text. All other values are JSON, so that labels and column names come back exactly.
const one = (selector, within = element) => within.querySelector(selector);
const all = (selector, within = element) => [...within.querySelectorAll(selector)];
const isText = (field) => field.matches("textarea, [type=text], [type=search]");
const panel = () => one("[role=tabpanel]:not([hidden])");

// Browser storage may be forbidden in a frame. The work then lasts as long as the page.
function stored(storage, name, value) {
  try {
    if (value !== undefined) window[storage].setItem(`knn-explain-${name}`, value);
    return window[storage].getItem(`knn-explain-${name}`);
  } catch { return null; }
}
const fresh = Array.from(crypto.getRandomValues(new Uint8Array(16)), (byte) => byte.toString(16).padStart(2, "0")).join("");
const secret = stored("localStorage", "visitor") ?? stored("localStorage", "visitor", fresh) ?? fresh;

let version = null, watching = false, catchingUp = false;
const latest = new Map(); // A control's newest request overtakes its earlier ones.

function fields(form) {
  const data = {};
  for (const field of form?.elements ?? []) {
    if (!field.name || field.matches("button")) continue;
    const many = field.name.endsWith("[]"), name = field.name.replace("[]", "");
    if (many) data[name] ??= [];
    if (field.matches("[type=radio], [type=checkbox]") && !field.checked) continue;
    const value = isText(field) ? field.value : field.type === "number" || field.type === "range" ? field.valueAsNumber : JSON.parse(field.value);
    if (many) data[name].push(value); else data[name] = value;
  }
  return data;
}

// Until a tab is drawn after a reload, what it held before counts.
const remembered = JSON.parse(stored("sessionStorage", "typed") ?? "{}");
const typedIn = (tab) => remembered[tab.id] ?? fields(one("form[data-keep]", tab));
for (const id in remembered) delete one(`#${id}`)?.dataset.version;
let leaving = false;
addEventListener("pagehide", () => {
  const tabs = leaving ? [] : all("[role=tabpanel]").map((tab) => [tab.id, typedIn(tab)]);
  stored("sessionStorage", "typed", JSON.stringify(Object.fromEntries(tabs)));
});

function say(message, tone, place) {
  if (all(".said").some((note) => note.textContent === message)) return;
  const note = Object.assign(document.createElement("div"), { className: `note said ${tone}`, textContent: message });
  note.setAttribute("role", tone === "bad" ? "alert" : "status");
  (place?.offsetParent ? place : one("#messages")).append(note);
  if (tone === "bad") note.scrollIntoView({ block: "nearest" });
}

// A long text scrolls within its box.
function showDeciding(within) {
  for (const passage of all("[data-deciding]", within)) {
    const box = passage.closest(".text");
    box.scrollTop = passage.offsetTop - Math.max(box.clientHeight - passage.offsetHeight, 0) / 2;
  }
}

function fill(id, html) {
  const region = one(`#${id}`), active = document.activeElement;
  const focused = region?.contains(active) && !active.matches("[data-key]") && active.id;
  if (!region) return;
  const caret = focused && isText(active) && [active.selectionStart, active.selectionEnd];
  const open = all("details[id][open]", region).map((details) => details.id);
  const stale = all("[data-stays]", region);
  region.innerHTML = html;
  region.inert = false;
  for (const old of stale) one(`#${old.id}`, region)?.replaceWith(Object.assign(old, { inert: true }));
  for (const details of all("details[id]", region)) details.open ||= open.includes(details.id);
  if (focused) one(`#${focused}`)?.focus({ preventScroll: true });
  if (caret) one(`#${focused}`)?.setSelectionRange(...caret);
  showDeciding(region);
  const shown = new Set(JSON.parse(one("[data-shown]")?.dataset.shown ?? "[]"));
  all("#map circle").forEach((dot, row) => dot.classList.toggle("out", !shown.has(row)));
}

async function send(action, data = {}, cause = null) {
  const place = cause?.closest("form, .card"), asker = place ?? `${action} ${data.tab}`, request = {};
  const result = place?.dataset.result && !("live" in place.dataset) ? one(`#${place.dataset.result}`) : null;
  if (cause) all(".said").forEach((note) => note.remove());
  place?.setAttribute("aria-busy", "true");
  if (result) result.inert = true;
  latest.set(asker, request);
  const reply = (await server.act({ secret, action, data, seen: panel().dataset.version }).catch(() => null)) ??
    { error: "The server does not answer. Reload the page once it is back, and log in again if it asks.", regions: { job: "" } };
  if (latest.get(asker) !== request) return;
  latest.delete(asker);
  version = reply.version ?? version;
  if (action === "draw" && JSON.stringify(data.typed) !== JSON.stringify(typedIn(one(`#tab-${data.tab}`)))) {
    delete one(`#tab-${data.tab}`).dataset.version; // Drawing it now would lose what was typed meanwhile.
    return refresh();
  }
  if (action === "draw") delete remembered[`tab-${data.tab}`];
  for (const [id, html] of Object.entries(reply.regions)) {
    delete remembered[id];
    fill(id, html);
    if (id.startsWith("tab-")) one(`#${id}`).dataset.version = reply.version;
  }
  if (reply.tab) {
    select(reply.tab);
    if (element.getBoundingClientRect().top < -100) one("[role=tablist]").scrollIntoView();
  }
  if (reply.download) Object.assign(document.createElement("a"), { href: reply.download, download: "" }).click();
  if (reply.busy && !watching) {
    watching = true;
    setTimeout(() => { watching = false; send("watch"); }, 400);
  }
  if (reply.version) await refresh();
  place?.removeAttribute("aria-busy");
  const id = reply.cause ?? place?.id, near = id ? one(`#${id}`) : place;
  if (reply.error && near?.dataset.result) fill(near.dataset.result, "");
  if (reply.error) say(reply.error, "bad", near);
  if (reply.notice) say(reply.notice, "good", near);
  if (reply.error) heldKeys.length = 0;
  while (heldKeys.length && !isSaving()) pressKey(heldKeys.shift(), true);
}

// Draw the open tab again if the work has changed since, and then whatever in it takes longer.
async function refresh() {
  const open = panel();
  if (version !== null && open.dataset.version !== version) {
    open.dataset.version = version;
    return send("draw", { tab: open.id.replace("tab-", ""), typed: typedIn(open) });
  }
  const later = one("[data-later]", open);
  if (!later || catchingUp) return;
  const action = later.dataset.later;
  delete later.dataset.later;
  catchingUp = true;
  send(action).finally(() => { catchingUp = false; refresh(); });
}

function select(name) {
  if (!one(`#tab-${name}`)) return;
  stored("sessionStorage", "tab", name);
  for (const tab of all("[role=tab]")) {
    const chosen = tab.dataset.tab === name;
    tab.setAttribute("aria-selected", chosen);
    tab.tabIndex = chosen ? 0 : -1;
    one(`#tab-${tab.dataset.tab}`).hidden = !chosen;
  }
  showDeciding(panel());
}

function act(control, form = null) {
  if (control.dataset.confirm && !confirm(control.dataset.confirm)) return;
  const action = control.dataset.action ?? form.dataset.action;
  return send(action, { ...fields(form), ...JSON.parse(control.dataset.with ?? "{}") }, control);
}

element.addEventListener("submit", (event) => {
  event.preventDefault();
  // A question overtakes the one before it, but a double click must not change the work twice.
  const form = event.target;
  if ("live" in form.dataset || form.dataset.result || !form.hasAttribute("aria-busy")) act(event.submitter ?? form, form);
});

let typing, unsent, changing;
element.addEventListener("input", ({ target }) => {
  if ("submit" in target.dataset && !one("#several").checked) {
    target.form.requestSubmit();
    target.checked = false;
  }
  if (!target.closest("[data-live]") || !target.name || !target.checkValidity()) return;
  clearTimeout(typing);
  unsent = () => { unsent = null; changing = act(target.form, target.form); };
  typing = setTimeout(() => unsent?.(), { number: 600, range: 80, search: 40 }[target.type] ?? 0);
});

element.addEventListener("change", async ({ target }) => {
  if (target.type !== "file" || !target.files.length) return;
  const file = target.files[0], form = target.form;
  all(".said").forEach((note) => note.remove());
  form.setAttribute("aria-busy", "true");
  try {
    if (file.size > Number(form.dataset.bytes)) return say(form.dataset.tooLarge, "bad", form);
    await send("upload", { path: (await upload(file)).path, name: file.name }, target);
  } catch {
    say("The upload did not arrive. Try it again.", "bad", form);
  } finally {
    form.removeAttribute("aria-busy");
    target.value = "";
  }
});

element.addEventListener("click", ({ target }) => {
  leaving = target.id === "logout" || target.dataset.action === "delete_work";
  const control = target.closest("[data-tab], [data-show], [data-set], [data-action]:not(form), circle");
  if (!control) return;
  if (control.dataset.tab) {
    all("#messages .said").forEach((note) => note.remove());
    select(control.dataset.tab);
    send("status");
  } else if (control.dataset.show) {
    const panes = control.closest("[data-panes]");
    for (const pane of all("[data-pane]", panes)) pane.hidden = pane.dataset.pane !== control.dataset.show;
    for (const button of all("[data-show]", panes)) button.setAttribute("aria-pressed", button.dataset.show === control.dataset.show);
  } else if (control.dataset.set) {
    const form = one(control.dataset.form);
    for (const [name, value] of Object.entries(JSON.parse(control.dataset.set))) {
      const field = form.elements[name];
      if (field) field.value = isText(field) ? value ?? "" : JSON.stringify(value);
    }
    act(form, form);
    const top = form.getBoundingClientRect().top;
    if (top < 0 || top > innerHeight * 0.7) form.scrollIntoView();
  } else if (control.matches("circle")) {
    send("open_row", { row: all("#map circle").indexOf(control) }, control);
  } else if (control.form && control.type === "submit") {
    return;
  } else if (control.closest("[data-live]")) {
    unsent?.();
    Promise.resolve(changing).then(() => act(control)); // The choice that was just made comes first.
  } else if (!control.closest("[aria-busy]")) {
    act(control);
  }
});

document.addEventListener("keydown", (event) => {
  const { target, key } = event;
  if (target.matches("[role=tab]") && (key === "ArrowLeft" || key === "ArrowRight")) {
    const tabs = all("[role=tab]"), next = tabs.at((tabs.indexOf(target) + (key === "ArrowLeft" ? -1 : 1)) % tabs.length);
    next.focus();
    return next.click();
  }
  if (target.matches("textarea") && key === "Enter" && (event.ctrlKey || event.metaKey)) return target.form.requestSubmit();
  if (target.matches("span[role=button]") && (key === "Enter" || key === " ")) {
    event.preventDefault();
    return target.click();
  }
  if (event.ctrlKey || event.metaKey || event.altKey || event.repeat) return;
  if (isSaving() && (key.length === 1 || key === "Enter")) {
    event.preventDefault();
    return heldKeys.push(key);
  }
  if (isText(target) || target.matches("select, [type=number]")) return;
  if (key === "Enter" && target.matches("button:not([role=tab]), a, summary")) return;
  if (pressKey(key)) event.preventDefault();
});

// Keys that are pressed while a label is saved wait for the next row, and then act in their order.
const heldKeys = [];
const isSaving = () => one("#labelling[aria-busy], #last[aria-busy]", panel());

function pressKey(key, held = false) {
  const active = document.activeElement;
  if (held && active.id === "new-reason") return key === "Enter" ? active.form.requestSubmit() : (active.value += key);
  const several = one("#several")?.checked, unfit = several ? "[data-if-one]" : "[data-if-several]";
  const control = all(`[data-key]:not(${unfit})`, panel()).find((button) => button.dataset.key === key.toLowerCase());
  if (control && isText(control)) control.focus(); else control?.click();
  return control;
}

select(stored("sessionStorage", "tab") ?? "explain");
send("status");
