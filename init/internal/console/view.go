// Package console shows the machine's state on its screen and its serial line. It reads no input.
package console

import (
	"cmp"
	"fmt"
	"strings"
	"time"
	"unicode"
)

// View is everything that the console says.
type View struct {
	Hostname, Version string
	// State is what the machine is doing, in a few words.
	State     string
	Addresses []string
	// Login is the command that reaches the machine, or why there is none.
	Login, Fingerprint string
	Now                time.Time
	TimeSource         string
	Disk               string
	Seed               string
	Update, Restart    string
	Bidders            []string
	Clusters           []Cluster
	// Problems have the root cause first, and the console shows only that one.
	Problems []string
	Warnings []string
}

// Cluster is one line of the list of clusters.
type Cluster struct{ Name, Phase, URL string }

type style string

// The styles are the parameters of the terminal's SGR sequence.
const (
	plain style = "0"
	title style = "0;1;37;44"
	good  style = "0;1;32"
	warn  style = "0;33"
	bad   style = "0;1;31"
)

const labelWidth = 11

// An item is a labelled text.
type item struct {
	label, text string
	style       style
}

func (v View) title() string { return fmt.Sprintf("%s - Berth %s", v.Hostname, v.Version) }

// items lists the most urgent first, since a screen cuts off the end.
func (v View) items() []item {
	items := []item{{"State", v.State, good}}
	if len(v.Problems) > 0 {
		items = []item{{"State", v.State, warn}, {"Problem", v.Problems[0], bad}}
	}
	items = append(items,
		item{"Addresses", cmp.Or(strings.Join(v.Addresses, "  "), "none"), plain},
		item{"Log in", v.Login, plain},
		item{"Host key", v.Fingerprint, plain},
		item{"Clock", v.Now.UTC().Format("2006-01-02 15:04:05 UTC, ") + v.TimeSource, plain},
		item{"Data", v.Disk, plain},
		item{"Seed", v.Seed, plain})
	if v.Update != "" {
		items = append(items, item{"Update", v.Update, plain})
	}
	if v.Restart != "" {
		items = append(items, item{"Restarted", v.Restart, plain})
	}
	for _, bidder := range v.Bidders {
		items = append(items, item{"Bidder", bidder, plain})
	}
	width := 0
	for _, c := range v.Clusters {
		width = max(width, len(c.Name))
	}
	for _, c := range v.Clusters {
		items = append(items, item{"Cluster", strings.TrimSpace(fmt.Sprintf("%-*s  %-12s  %s", width, c.Name, c.Phase, c.URL)), plain})
	}
	for _, warning := range v.Warnings {
		items = append(items, item{"Warning", warning, warn})
	}
	return items
}

func (i item) String() string { return fmt.Sprintf("%-*s%s", labelWidth, i.label, printable(i.text)) }

// String returns the whole view as plain text, with every problem.
func (v View) String() string {
	items := v.items()
	for _, problem := range v.Problems[min(1, len(v.Problems)):] {
		items = append(items, item{"Problem", problem, bad})
	}
	lines := []string{printable(v.title())}
	for _, i := range items {
		if i.text != "" {
			lines = append(lines, i.String())
		}
	}
	return strings.Join(lines, "\n") + "\n"
}

// printable keeps a seed's text or a DHCP server's from steering the terminal.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		switch {
		case unicode.IsSpace(r):
			return ' '
		case !unicode.IsPrint(r):
			return '?'
		}
		return r
	}, text)
}

// row is one line of a screen.
type row struct {
	text  string
	style style
}

// rows lays the view out on a screen, and returns exactly height rows.
func (v View) rows(width, height int) []row {
	// A character in the last column would move the cursor to the next row.
	width = max(width-1, labelWidth+10)
	rows := []row{{fmt.Sprintf(" %-*.*s", width-1, width-1, printable(v.title())), title}, {}}
	previous := ""
	for _, i := range v.items() {
		label := i.label
		switch label {
		case previous:
			label = ""
		case "Addresses", "Cluster", "Warning":
			rows = append(rows, row{})
		}
		previous = i.label
		for _, line := range wrap(printable(i.text), width-labelWidth-1) {
			rows = append(rows, row{fmt.Sprintf(" %-*s%s", labelWidth, label, line), i.style})
			label = ""
		}
	}
	if len(rows) > height {
		more := fmt.Sprintf(" and %d more lines: see `system status`", len(rows)-height+1)
		return append(rows[:height-1], row{more[:min(len(more), width)], plain})
	}
	return append(rows, make([]row, height-len(rows))...)
}

// wrap breaks text at spaces, and inside a word that is longer than a line.
func wrap(text string, width int) (lines []string) {
	for rest := []rune(text); len(rest) > 0; {
		cut := min(width, len(rest))
		for i := cut; cut < len(rest) && i > 0; i-- {
			if rest[i] == ' ' {
				cut = i
				break
			}
		}
		lines = append(lines, string(rest[:cut]))
		for rest = rest[cut:]; len(rest) > 0 && rest[0] == ' '; {
			rest = rest[1:]
		}
	}
	return lines
}
