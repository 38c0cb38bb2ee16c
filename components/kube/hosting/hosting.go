//go:build linux

// Package hosting is how the daemon talks to a cluster that runs as one process. It can run a controller-manager or a scheduler
// inside the apiserver's process, and send it requests without TLS. A process outlives its daemon, so all of this is a stored format.
//
// The daemon opens a connection for each member, and sends a Request with the member's log file. The process says whether the
// member runs, and closes the connection when it has ended. A member outlives its connection, so the next daemon can adopt it.
package hosting

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/netns"
)

// Variable is set in the environment of an apiserver that the daemon starts. Upstream's programs ignore it.
const Variable = "BERTH_HOSTING"

// DaemonUser is Berth's own identity in a cluster.
const DaemonUser = "berth:admin"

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

// belongsTo reports whether a user is at the other end of a connection.
func belongsTo(conn *net.UnixConn, user int) bool {
	raw, err := conn.SyscallConn()
	if err != nil {
		return false
	}
	var who *unix.Ucred
	errControl := raw.Control(func(fd uintptr) { who, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	return errControl == nil && err == nil && int(who.Uid) == user
}

func dialIn(namespace *netns.Namespace, to *net.UnixAddr) (conn *net.UnixConn, err error) {
	err = namespace.Do(func() error {
		conn, err = net.DialUnix(to.Net, nil, to)
		return err
	})
	return conn, err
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
