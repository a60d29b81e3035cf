class Reader:
    """It keeps a task's history as the page does."""

    def __init__(self, server, task_id, **params):
        self.get = lambda **more: server.client.get(f"/api/tasks/{task_id}/history", params=params | more)
        self.entries, self.live, self.cursor, self.pages = {}, [], "", 0

    def read(self):
        more = True
        while more:
            page = self.get(cursor=self.cursor).raise_for_status().json()
            self.entries |= {each["key"]: each for each in page["entries"]}
            self.live, self.cursor, more = page["live"], page["cursor"] or "", page["more"]
            self.pages += 1
        return self

    def texts(self, *kinds):
        return [each["text"] for each in self.entries.values() if each["kind"] in kinds]

    def calls(self, *names):
        calls = (each["call"] for each in self.entries.values() if each["kind"] == "call")
        return [tuple(each[name] for name in names) for each in calls]
