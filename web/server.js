import { api } from "../../scripts/api.js";

/** Rejects with the server's own words. */
export async function post(route, body = {}) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await api.fetchApi(`/spillway/${route}`, options);
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}
