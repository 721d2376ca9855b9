// The address holds what is shown, so that reloading, Back and a shared link all show it again.

const address = {
  read: () => new URLSearchParams(location.hash.includes("=") ? location.hash.slice(1) : ""),
  // A null removes that name. Each change is an entry in the browser's history.
  change(values) {
    const wanted = this.read();
    for (const [name, value] of Object.entries(values)) value === null ? wanted.delete(name) : wanted.set(name, value);
    if (`#${wanted}` !== location.hash) history.pushState(null, "", `#${wanted}`);
  },
};

// Following a link to a section would replace the address.
addEventListener("click", (event) => {
  const section = byId(event.target.closest("a[href^='#']")?.hash.slice(1));
  if (!section) return;
  event.preventDefault();
  section.tabIndex = -1;
  section.focus({ preventScroll: true });
  section.scrollIntoView();
});
