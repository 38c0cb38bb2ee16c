package yamltree

import (
	"bytes"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// maxSeparators bounds the library's own tree, which is built before values can be counted and takes 200 bytes for
// each. Without it, a file within the size limit could take all of PID 1's memory.
const maxSeparators = 1_000_000

const (
	noBreakSpace = "\u00a0"
	pastedSpace  = "this line has a no-break space, as text from a web page may: type its spaces again"
)

// Text removes a byte order mark, and turns text that it marks as UTF-16 into UTF-8.
func Text(data []byte) []byte {
	// Neither transformer fails: the decoder replaces what it cannot read.
	text, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	return text
}

func checkText(data []byte, part string) error {
	at, separators := Place{Part: part}, 0
	for line := range bytes.Lines(data) {
		if at.Line++; !utf8.Valid(line) || bytes.IndexByte(line, 0) >= 0 {
			return at.Errorf("this is not UTF-8 text: save the file as UTF-8")
		}
		if line = bytes.TrimSpace(line); len(line) > 0 && line[0] != '#' {
			separators++
		}
		// What looks like a comment may end a quotation, and YAML has four more ways to break a line.
		for _, mark := range []string{",", "- ", "-\t", "[", "{", "?", "\r", "\u0085", "\u2028", "\u2029"} {
			separators += bytes.Count(line, []byte(mark))
		}
		if separators > maxSeparators {
			return at.Errorf("the file has more than %d lines and list items: remove what Berth does not act on", maxSeparators)
		}
	}
	return nil
}

// explain names what pasting leaves in a file, which the library's message does not.
func explain(err error, data []byte, part string) error {
	at := Place{Part: part}
	for line := range bytes.Lines(data) {
		at.Line++
		if bytes.HasPrefix(line, []byte("```")) {
			return at.Errorf("this is a Markdown fence: remove each line that starts with ```")
		}
		if setting, _, _ := bytes.Cut(line, []byte("#")); bytes.Contains(setting, []byte(noBreakSpace)) {
			return at.Errorf(pastedSpace)
		}
	}
	return Place{Part: part}.Errorf("%s (this is not valid YAML: check its indentation, which takes spaces only, and its quotes)",
		strings.TrimPrefix(err.Error(), "yaml: "))
}
