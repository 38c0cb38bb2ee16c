//go:build linux

// Package control carries the `system` commands to PID 1, over a unix socket that only root can reach.
//
// A client sends one Request and reads replies until the last. Both ends are the same binary, so the format is not stored.
package control

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"time"

	"github.com/berth/berth/internal/accept"
)

// Action names what PID 1 is asked to do.
type Action string

// The actions.
const (
	Status         Action = "status"
	Reboot         Action = "reboot"
	PowerOff       Action = "poweroff"
	Reset          Action = "reset"
	Install        Action = "install"
	RestartDaemon  Action = "restart-daemon"
	Update         Action = "update"
	Rollback       Action = "rollback"
	RecoveryKey    Action = "recovery-key"
	Unlock         Action = "unlock"
	Restore        Action = "restore"
	Mirror         Action = "mirror"
	AcceptOutdated Action = "accept-outdated"
)

// Request is one command.
type Request struct {
	Action Action
	// Target is the disk of an Install or a Mirror, the host name that confirms a Reset, the file of an Update, or the key of an Unlock or a Restore.
	Target string
	// Force lets an Install or a Mirror erase the disk, a RestartDaemon kill, a RecoveryKey replace one, and the others end guests.
	Force bool
	// These are the flags of an Update or a Rollback.
	Timeout         time.Duration
	Drain, BackedUp bool
}

// Progress is told the present step and how far that is, or -1.
type Progress func(step string, percent int)

// Counter returns a function that takes the bytes of one step, and reports each new percent.
func (p Progress) Counter(step string) func(done, total int64) {
	shown := -1
	return func(done, total int64) {
		if percent := int(100 * done / total); percent != shown {
			shown = percent
			p(step, percent)
		}
	}
}

// A Handler does what a Request asks, and returns words for the operator. Its context ends if the client goes away.
type Handler func(ctx context.Context, request Request, progress Progress) (string, error)

type reply struct {
	Percent     int
	Last        bool
	Text, Error string
}

// Serve answers until the listener is closed.
func Serve(listener net.Listener, handle Handler) {
	accept.Each(listener, func(conn net.Conn) { go answer(conn, handle) })
}

func answer(conn net.Conn, handle Handler) {
	defer conn.Close()
	var request Request
	if json.NewDecoder(conn).Decode(&request) != nil {
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go func() {
		_, _ = io.Copy(io.Discard, conn)
		cancel()
	}()
	// A write fails only if the client has gone, which cancels the work.
	replies := json.NewEncoder(conn)
	text, err := handle(ctx, request, func(step string, percent int) { _ = replies.Encode(reply{Text: step, Percent: percent}) })
	last := reply{Last: true, Text: text}
	if err != nil {
		last.Error = err.Error()
	}
	_ = replies.Encode(last)
}

// Call sends a request to the socket and returns the answer. Progress may be nil.
func Call(ctx context.Context, socket string, request Request, progress Progress) (string, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if errors.Is(err, fs.ErrNotExist) {
		return "", errors.New("this command is for a machine that was booted from Berth's image: run it there, as `ssh berth@HOST system ...`")
	} else if err != nil {
		return "", fmt.Errorf("reach PID 1: %w", err)
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	if err := json.NewEncoder(conn).Encode(request); err != nil {
		return "", fmt.Errorf("ask PID 1: %w", err)
	}
	for replies := json.NewDecoder(conn); ; {
		var r reply
		switch err := replies.Decode(&r); {
		case err != nil:
			return "", fmt.Errorf("read PID 1's answer: %w", err)
		case r.Error != "":
			return "", errors.New(r.Error)
		case r.Last:
			return r.Text, nil
		case progress != nil:
			progress(r.Text, r.Percent)
		}
	}
}
