//go:build linux

package system

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/berth/berth/init/internal/control"
)

const (
	minTrial = 10 * time.Second
	// stallTime is how long a server may send nothing.
	stallTime = 2 * time.Minute
)

// trialCommand returns a command with the flags that an update and a rollback share.
func trialCommand(request *control.Request, short string) *cobra.Command {
	cmd := command(request, short)
	cmd.Flags().DurationVar(&request.Timeout, "timeout", 15*time.Minute, "how long the daemon and the clusters get to come back")
	cmd.Flags().BoolVar(&request.Drain, "drain", false, "first sell no more guests, and wait until those that run have ended")
	cmd.Flags().BoolVar(&request.Force, "end-guests", false, "end the running guests and erase their disks, instead of keeping them across the restart")
	cmd.Flags().BoolVar(&request.BackedUp, "backed-up", false, "allow an external database to be migrated, which a failed trial cannot undo")
	cmd.MarkFlagsMutuallyExclusive("drain", "end-guests")
	cmd.PreRunE = func(cmd *cobra.Command, _ []string) error {
		if request.Timeout < minTrial {
			return fmt.Errorf("a machine cannot restart within %v: give a --timeout of at least %v", request.Timeout, minTrial)
		}
		_, err := machineStatus(cmd)
		return err
	}
	return cmd
}

func rollback() *cobra.Command {
	return trialCommand(&control.Request{Action: control.Rollback}, "Return to the root that ran before the last update")
}

func update() *cobra.Command {
	request := control.Request{Action: control.Update}
	cmd := trialCommand(&request, "Try a signed update, and keep it if everything comes back")
	cmd.Use, cmd.Args = "update FILE|URL", cobra.ExactArgs(1)
	cmd.Example = "  ssh berth@HOST system update - < berth.update\n  ssh berth@HOST system update https://example.org/berth.update"
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		source, failed, err := openSource(cmd.Context(), args[0])
		if err != nil {
			return err
		}
		defer source.Close()
		request.Target = fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), source.Fd())
		err = send(cmd, request)
		select {
		case cause := <-failed:
			if err != nil {
				return fmt.Errorf("%w (the download ended: %w)", err, cause)
			}
		default:
		}
		return err
	}
	return cmd
}

// openSource returns a file for PID 1 to read. If a download breaks off, its cause is in failed before the file ends.
func openSource(ctx context.Context, name string) (source *os.File, failed <-chan error, err error) {
	switch lower := strings.ToLower(name); {
	case strings.HasPrefix(lower, "http://") || strings.HasPrefix(lower, "https://"):
		return download(ctx, name)
	case strings.Contains(name, "://"):
		return nil, nil, errors.New("an update's URL starts with http:// or https://")
	case name == "-" || name == "/dev/stdin":
		if term.IsTerminal(int(os.Stdin.Fd())) {
			return nil, nil, errors.New("the update is read from standard input: redirect that from the file, and run ssh without -t")
		}
		return os.Stdin, nil, nil
	}
	if source, err = os.Open(name); err != nil {
		return nil, nil, fmt.Errorf("%w; to send a file from your computer, run `ssh berth@HOST system update - < FILE`", err)
	}
	return source, nil, nil
}

// download keeps the URL, which may hold a token, out of its errors.
func download(ctx context.Context, address string) (*os.File, <-chan error, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	stalled := time.AfterFunc(stallTime, func() { cancel(errors.New("the server sends nothing")) })
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return nil, nil, errors.New("the update's URL is not valid")
	}
	response, err := http.DefaultClient.Do(request) //nolint:bodyclose // the goroutine below does
	if err != nil {
		return nil, nil, fmt.Errorf("download the update: %w; check the URL and the network", errors.Unwrap(err))
	}
	if response.StatusCode != http.StatusOK {
		response.Body.Close()
		return nil, nil, fmt.Errorf("download the update: HTTP status %d; check the URL", response.StatusCode)
	}
	reader, writer, err := os.Pipe()
	if err != nil {
		return nil, nil, errors.Join(err, response.Body.Close())
	}
	failed := make(chan error, 1)
	go func() {
		defer writer.Close()
		defer response.Body.Close()
		if _, err := io.Copy(writer, watched{response.Body, stalled}); err != nil {
			failed <- err
		}
	}()
	return reader, failed, nil
}

// watched runs a timer while it waits for its reader.
type watched struct {
	io.Reader
	timer *time.Timer
}

func (w watched) Read(p []byte) (int, error) {
	w.timer.Reset(stallTime)
	defer w.timer.Stop()
	return w.Reader.Read(p)
}
