// What outlives a reload. It is in sessionStorage, so it belongs to this tab and ends with it.

// An object whose fields are saved whenever one is set.
export function kept(name, defaults) {
  const save = (fields) => {
    try {
      sessionStorage.setItem(name, JSON.stringify(fields));
    } catch {
      sessionStorage.removeItem(name); // It is over the quota, and an older draft must not come back.
    }
    return true;
  };
  return new Proxy(
    { ...defaults, ...JSON.parse(sessionStorage.getItem(name)) },
    {
      set: (fields, key, value) => save(Object.assign(fields, { [key]: value })),
    },
  );
}
