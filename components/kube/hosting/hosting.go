//go:build linux

// Package hosting lets the daemon run a controller-manager or a scheduler inside its apiserver's process.
//
// The daemon opens a connection for each member, and sends a Request with the member's log file. The process says whether the
// member runs, and closes the connection when it has ended. A member outlives its connection, so the next daemon can adopt it.
package hosting

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

const (
	maxMessage = 64 << 10
	// answerTimeout is long enough for a process that its cgroup throttles.
	answerTimeout = 30 * time.Second
)

// Request names a member. With Args it starts the member, and without it only attaches to one that runs.
type Request struct {
	Member string   `json:"member"`
	Args   []string `json:"args,omitempty"`
}

// The words after a Request. Any other from the process says how the member has failed.
const (
	wordRunning = "running"
	wordRefused = "refused"
	wordStop    = "stop"
)

// address is in the abstract namespace, which belongs to the cluster's network namespace. So no file can be left behind.
func address(pid int) *net.UnixAddr {
	return &net.UnixAddr{Net: "unixpacket", Name: fmt.Sprint("@berth-kubernetes-", pid)}
}

// peer returns who is at the other end of a connection.
func peer(conn *net.UnixConn) (who *unix.Ucred, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	errControl := raw.Control(func(fd uintptr) { who, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	return who, errors.Join(errControl, err)
}

func send(conn *net.UnixConn, request Request, log *os.File) error {
	message, _ := json.Marshal(request) // nothing in it can fail
	var rights []byte
	if log != nil {
		rights = unix.UnixRights(int(log.Fd()))
	}
	_, _, err := conn.WriteMsgUnix(message, rights, nil)
	return err
}

// receive returns a nil log if none came.
func receive(conn *net.UnixConn) (request Request, log *os.File, err error) {
	message, control := make([]byte, maxMessage), make([]byte, unix.CmsgSpace(4))
	size, controlSize, _, _, err := conn.ReadMsgUnix(message, control)
	if err != nil {
		return request, nil, err
	}
	if parts, _ := unix.ParseSocketControlMessage(control[:controlSize]); len(parts) == 1 {
		if fds, _ := unix.ParseUnixRights(&parts[0]); len(fds) == 1 {
			log = os.NewFile(uintptr(fds[0]), "log")
		}
	}
	return request, log, json.Unmarshal(message[:size], &request)
}

func readWord(conn *net.UnixConn) (string, error) {
	word := make([]byte, 1024)
	size, err := conn.Read(word)
	return string(word[:max(size, 0)]), err
}
