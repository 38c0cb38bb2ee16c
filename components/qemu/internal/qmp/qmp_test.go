//go:build linux

package qmp

import (
	"bufio"
	"strings"
	"testing"
)

// Whatever a QEMU sends, an error stays short, and no answer is made up.
func FuzzRead(f *testing.F) {
	f.Add(`{"QMP": {}}` + "\r\n" + `{"event": "STOP"}` + "\r\n" + `{"return": {"status": "paused"}}` + "\r\n")
	f.Add(`{"error": {"desc": "` + strings.Repeat("x", 5000) + `"}}`)
	f.Add(`{"event": "STOP"}`)
	f.Add(strings.Repeat("[", maxMessage+1))
	f.Fuzz(func(t *testing.T, text string) {
		var result struct{ Status string }
		err := (&Monitor{messages: bufio.NewScanner(strings.NewReader(text))}).read(&result)
		if err == nil && !strings.Contains(strings.ToLower(text), "return") && !strings.Contains(text, `\u`) || err != nil && len(err.Error()) > 4000 {
			t.Errorf("got %+v and %v", result, err)
		}
	})
}
