package cli

import (
	"strings"
	"testing"
)

func TestAGuestCannotSteerTheTerminal(t *testing.T) {
	var shown strings.Builder
	err := copyPrintable(&shown, strings.NewReader("[\x1b[0;32m OK \x1b[0m] up\r\n\x1b]0;title\a\x9b2J\rlast"))
	if want := "[ OK ] up\n ]0;title \ufffd2J last\n"; err != nil || shown.String() != want {
		t.Errorf("got %q and %v, want %q", &shown, err, want)
	}
}
