//go:build linux

package console

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// A Console keeps its terminals up to date. Its methods may be called from any goroutine.
type Console struct {
	view    func() View
	outputs []*output
}

// An output has a goroutine of its own, so that a stuck serial line holds nothing else up.
type output struct {
	mu   sync.Mutex
	show func(View)
}

// Start shows the view on the screen, and on each serial line that the kernel's command line names as a console.
func Start(view func() View) *Console {
	c := &Console{view: view}
	active, _ := os.ReadFile("/sys/class/tty/console/active")
	for name := range strings.FieldsSeq(strings.ReplaceAll(string(active), "tty0", "tty1")) {
		// Without O_NONBLOCK, a serial line waits for its carrier.
		terminal, err := os.OpenFile("/dev/"+name, os.O_RDWR|unix.O_NOCTTY|unix.O_NONBLOCK, 0)
		if err != nil {
			continue
		}
		out := &output{show: (&transcript{to: terminal}).show}
		if name == "tty1" {
			out.show = newScreen(terminal).show
		}
		c.outputs = append(c.outputs, out)
		go func() {
			for ; ; time.Sleep(time.Second) {
				out.refresh(view)
			}
		}()
	}
	return c
}

func (o *output) refresh(view func() View) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.show(view())
}

// Flush shows the present view, and waits a moment for it to get out.
func (c *Console) Flush() {
	done := make(chan struct{}, len(c.outputs))
	for _, out := range c.outputs {
		go func() {
			out.refresh(c.view)
			done <- struct{}{}
		}()
	}
	deadline := time.After(2 * time.Second)
	for range c.outputs {
		select {
		case <-done:
		case <-deadline:
			return
		}
	}
}

// A screen is redrawn in place, and only where it changed.
type screen struct {
	terminal *os.File
	shown    []row
	cleared  time.Time
}

func newScreen(terminal *os.File) *screen {
	if settings, err := unix.IoctlGetTermios(int(terminal.Fd()), unix.TCGETS); err == nil {
		// Keys would scribble on the screen, and Ctrl-S would freeze it.
		settings.Lflag &^= unix.ECHO
		settings.Iflag &^= unix.IXON
		_ = unix.IoctlSetTermios(int(terminal.Fd()), unix.TCSETS, settings)
	}
	return &screen{terminal: terminal}
}

func (s *screen) show(view View) {
	size, err := unix.IoctlGetWinsize(int(s.terminal.Fd()), unix.TIOCGWINSZ)
	if err != nil {
		return
	}
	rows := view.rows(int(size.Col), int(cmp.Or(size.Row, 25)))
	var text strings.Builder
	// The kernel writes its errors over the screen, so now and then it is drawn afresh.
	if len(rows) != len(s.shown) || time.Since(s.cleared) > time.Minute {
		text.WriteString("\x1b[0m\x1b[2J\x1b[?25l")
		s.shown, s.cleared = make([]row, len(rows)), time.Now()
	}
	for i, r := range rows {
		if r != s.shown[i] {
			fmt.Fprintf(&text, "\x1b[%d;1H\x1b[%sm%s\x1b[0m\x1b[K", i+1, cmp.Or(r.style, plain), r.text)
		}
	}
	s.shown = rows
	_, _ = s.terminal.WriteString(text.String()) // there is nowhere to report it
}

// A transcript prints each line once, when it is new, which suits a serial line and whatever logs it.
type transcript struct {
	to       io.Writer
	shown    []string
	troubled bool
}

func (t *transcript) show(view View) {
	var text strings.Builder
	var keys []string
	for _, i := range append([]item{{label: "Machine", text: view.title()}}, view.items()...) {
		key := i.String()
		// The time and the free space change all the time.
		switch i.label {
		case "Clock":
			key = i.label + view.TimeSource
		case "Data":
			key, _, _ = strings.Cut(key, ",")
		}
		if keys = append(keys, key); i.text != "" && !slices.Contains(t.shown, key) {
			fmt.Fprintln(&text, i)
		}
	}
	if len(view.Problems) == 0 && t.troubled {
		fmt.Fprintln(&text, item{label: "Problem", text: "none"})
	}
	t.shown, t.troubled = keys, len(view.Problems) > 0
	if text.Len() > 0 {
		_, _ = io.WriteString(t.to, text.String()) // there is nowhere to report it
	}
}
