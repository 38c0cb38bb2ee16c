package main

import (
	"fmt"
	"regexp"
	"strings"
)

// sentence turns a field's comment into Markdown that begins with the field's key in place of its Go name.
func sentence(key, facts, comment string) string {
	text := "**`" + key + "`**"
	if facts != "" {
		text += " (" + facts + ")"
	}
	if words := strings.Fields(comment); len(words) > 0 {
		text += " " + strings.Join(words[1:], " ")
	}
	return regexp.MustCompile(`docs/([-\w]+\.md)(#[-\w]+)?`).ReplaceAllString(text, "[$1]($1$2)")
}

func bullet(page *strings.Builder, depth int, text string) {
	fmt.Fprintf(page, "%s- %s\n", strings.Repeat("  ", depth), text)
}
