// Keeps the view in the URL's fragment, so that a reload or a link restores it.

const getViewParameter = (name) => new URLSearchParams(location.hash.slice(1)).get(name);

function setViewParameter(name, value) {
  const parameters = new URLSearchParams(location.hash.slice(1));
  if (value === undefined) parameters.delete(name);
  else parameters.set(name, value);
  try {
    history.replaceState(null, "", `#${parameters}`);
  } catch {
    // A sandboxed frame forbids it, and Safari limits its rate. The view does not depend on it.
  }
}

// A link to another view of the open page changes only the fragment, which loads nothing.
addEventListener("hashchange", () => location.reload());
