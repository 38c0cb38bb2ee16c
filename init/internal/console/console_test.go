//go:build linux

package console

import (
	"strings"
	"testing"
	"time"
	"unicode"
	"unicode/utf8"
)

func TestTranscriptPrintsOnlyNews(t *testing.T) {
	var text strings.Builder
	serial := &transcript{to: &text}
	view := View{State: "Running", Disk: "/dev/vda7, 3 GiB free", Problems: []string{"No cable.", "No time server."}}
	serial.show(view)
	if got := text.String(); !strings.Contains(got, "No cable.") || strings.Contains(got, "No time server.") {
		t.Errorf("got %q, want the first problem alone", got)
	}

	text.Reset()
	view.Now, view.Disk, view.Problems, view.Addresses = time.Now(), "/dev/vda7, 2 GiB free", nil, []string{"192.0.2.7"}
	serial.show(view)
	if got, want := text.String(), "Addresses  192.0.2.7\nProblem    none\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestFullScreenKeepsTheProblem(t *testing.T) {
	view := View{Problems: []string{"The disk is full."}, Clusters: make([]Cluster, 200)}
	for i := range view.Clusters {
		view.Clusters[i].Name = "demo"
	}
	rows := view.rows(80, 25)
	if !strings.Contains(rows[2].text, "The disk is full.") || !strings.Contains(rows[24].text, "more lines") {
		t.Errorf("got %v", rows)
	}
}

func FuzzAnyTextFitsTheScreen(f *testing.F) {
	f.Add("\x1b[2Jé\r\n"+strings.Repeat("long", 90)+" a  b", uint8(58), uint8(24))
	f.Fuzz(func(t *testing.T, text string, w, h uint8) {
		width, height := int(w)+labelWidth+11, int(h)+1
		rows := View{Hostname: text, Problems: []string{text}, Warnings: []string{text}}.rows(width, height)
		if len(rows) != height {
			t.Fatalf("got %d rows, want %d", len(rows), height)
		}
		for _, r := range rows {
			if utf8.RuneCountInString(r.text) >= width || strings.ContainsFunc(r.text, unicode.IsControl) {
				t.Errorf("%q does not fit %d columns", r.text, width)
			}
		}
	})
}
