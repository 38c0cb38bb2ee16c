package routes

import (
	"net/http"
	"slices"
	"strings"
)

// consolePrefix starts the name of each of the console's cookies. Browsers keep such a cookie to the host that set it,
// also against an app's scripts. The rules here are for clients that do not.
const consolePrefix = "__host-berth"

// consoles also sees through an empty name, since a browser sends "=a=b" back as "a=b".
func consoles(pair string) bool {
	return strings.HasPrefix(strings.ToLower(strings.TrimLeft(pair, " \t=")), consolePrefix)
}

// ScrubRequest keeps the console's cookies from an app.
func ScrubRequest(header http.Header) {
	rewrite(header, "Cookie", func(line string) string {
		return strings.TrimSpace(strings.Join(slices.DeleteFunc(strings.Split(line, ";"), consoles), ";"))
	})
}

// ScrubResponse keeps an app's cookies to its own name. No name is below that, so each Domain is needless or reaches others.
func ScrubResponse(header http.Header) {
	rewrite(header, "Set-Cookie", func(line string) string {
		parts := strings.Split(line, ";")
		if consoles(parts[0]) {
			return ""
		}
		attributes := slices.DeleteFunc(parts[1:], func(attribute string) bool {
			name, _, _ := strings.Cut(attribute, "=")
			return strings.EqualFold(strings.TrimSpace(name), "domain")
		})
		return strings.Join(parts[:1+len(attributes)], ";")
	})
	// A browser clears cookies for the whole registered domain.
	rewrite(header, "Clear-Site-Data", func(line string) string {
		return strings.TrimSpace(strings.Join(slices.DeleteFunc(strings.Split(line, ","), func(kind string) bool {
			return strings.Contains(strings.ToLower(kind), "cookies") || strings.Contains(kind, "*")
		}), ","))
	})
}

// rewrite edits each line of a header, and drops those that come back empty.
func rewrite(header http.Header, name string, edit func(string) string) {
	lines := header.Values(name)
	header.Del(name)
	for _, line := range lines {
		if line = edit(line); line != "" {
			header.Add(name, line)
		}
	}
}
