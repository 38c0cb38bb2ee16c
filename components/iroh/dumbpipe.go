//go:build linux

package iroh

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/components/process"
)

// ticketLine starts the line in which a listening dumbpipe prints its ticket.
const ticketLine = "dumbpipe connect-tcp "

// A dumbpipe is one process, with what it has written to its standard error.
type dumbpipe struct {
	process *process.Process
	// tickets gets the first that is printed.
	tickets chan string
	// ended is closed when the process has ended, and err then says why.
	ended chan struct{}
	err   error
}

func startDumbpipe(stream *os.File, spec process.Spec) (*dumbpipe, error) {
	output, stderr, err := os.Pipe()
	if err != nil {
		return nil, fmt.Errorf("make a pipe: %w", err)
	}
	defer stderr.Close()
	spec.Files = &[3]*os.File{stream, stream, stderr}
	d := &dumbpipe{tickets: make(chan string, 1), ended: make(chan struct{})}
	if d.process, err = process.Start(spec); err != nil {
		output.Close()
		return nil, err
	}
	go func() {
		defer close(d.ended)
		last := d.read(output)
		output.Close()
		if err := d.process.Wait(context.Background()); err != nil {
			d.err = fmt.Errorf("dumbpipe: %.300q", cmp.Or(last, err.Error()))
		}
	}()
	return d, nil
}

// read returns the last line that is not a ticket.
func (d *dumbpipe) read(output io.Reader) (last string) {
	for lines := bufio.NewScanner(output); lines.Scan(); {
		if ticket, ok := strings.CutPrefix(lines.Text(), ticketLine); !ok {
			last = cmp.Or(strings.TrimPrefix(lines.Text(), "error: "), last)
		} else if len(d.tickets) == 0 {
			d.tickets <- ticket
		}
	}
	return last
}

// stop gives the process some time to end by itself, and then ends it.
func (d *dumbpipe) stop(after time.Duration) {
	select {
	case <-d.ended:
	case <-time.After(after):
		_ = d.process.Stop(unix.SIGKILL, 0) // Host.Close ends one that outlasts this
	}
}
