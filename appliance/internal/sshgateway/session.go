//go:build linux

package sshgateway

import (
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"sync"

	"golang.org/x/crypto/ssh"

	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/internal/duplex"
)

// maxRequests bounds those of one session that wait for its VM.
const maxRequests = 64

// A wish is what a session's variables say about its VM.
type wish struct {
	session string
	keep    bool
}

func (w wish) check() error {
	if ok, _ := regexp.MatchString(`^[-a-zA-Z0-9._]{0,63}$`, w.session); !ok {
		return xrpc.Forbidden("LC_SESSION is up to 63 letters, digits, dots, dashes and underscores")
	}
	return nil
}

// A beginning is a session's requests up to the one that runs something.
type beginning struct {
	wish
	terminal bool
	requests []*ssh.Request
}

// awaitCommand agrees to the requests in the guest's name, since which guest it is depends on them.
func awaitCommand(requests <-chan *ssh.Request) (b beginning, ok bool) {
	for request := range requests {
		runs := request.Type == "exec" || request.Type == "shell" || request.Type == "subsystem"
		// An agent or a display would be open to the guest's host, who is a stranger.
		taken := runs || slices.Contains([]string{"env", "pty-req", "window-change"}, request.Type) && len(b.requests) < maxRequests
		if _ = request.Reply(taken, nil); !taken {
			continue
		}
		b.requests, b.terminal = append(b.requests, request), b.terminal || request.Type == "pty-req"
		var variable struct{ Name, Value string }
		switch {
		case runs:
			return b, true
		case request.Type != "env" || ssh.Unmarshal(request.Payload, &variable) != nil:
		case variable.Name == "LC_SESSION":
			b.session = variable.Value
		case variable.Name == "LC_KEEP_VM":
			b.keep = !slices.Contains([]string{"", "0", "false", "no"}, strings.ToLower(variable.Value))
		}
	}
	return b, false
}

var errLost = errors.New("the connection to the VM was lost")

// run replays a session's beginning in the guest, and relays the rest.
func (b beginning) run(guest *ssh.Client, near ssh.Channel, fromUser <-chan *ssh.Request) error {
	far, fromGuest, err := guest.OpenChannel("session", nil)
	if err != nil {
		return fmt.Errorf("the VM opens no session: %w", err)
	}
	defer far.Close()
	for i, request := range b.requests {
		last := i == len(b.requests)-1
		if ok, err := far.SendRequest(request.Type, last, request.Payload); err != nil {
			return errLost
		} else if last && !ok {
			return fmt.Errorf("the VM refused the %s", request.Type)
		}
	}
	if !relay(near, fromUser, far, fromGuest) {
		return errLost
	}
	return nil
}

// relay joins two sessions until the guest's is closed and its output is passed on. It reports whether the command ended.
func relay(near ssh.Channel, fromUser <-chan *ssh.Request, far ssh.Channel, fromGuest <-chan *ssh.Request) (exited bool) {
	// Either end may go at any time, which ends the other.
	pass := func(to ssh.Channel, request *ssh.Request) {
		ok, _ := to.SendRequest(request.Type, request.WantReply, request.Payload)
		_ = request.Reply(ok, nil)
	}
	go func() {
		for request := range fromUser {
			pass(far, request)
		}
		_ = far.Close()
	}()
	var output sync.WaitGroup
	output.Go(func() { duplex.Relay(far, near, near) })
	output.Go(func() { _, _ = io.Copy(near.Stderr(), far.Stderr()) })
	for request := range fromGuest {
		exited = exited || request.Type == "exit-status" || request.Type == "exit-signal"
		pass(near, request)
	}
	output.Wait()
	return exited
}
