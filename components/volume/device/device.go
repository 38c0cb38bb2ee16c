//go:build linux

// Package device turns a volume on the appliance into a block device on a node, with no more of the kernel than FUSE and loop.
//
// A helper process holds the volume's client and serves it as the one file of a FUSE file system, which backs a loop device.
// The helper outlives the agent. That file system is mounted nowhere, so it ends with the loop device, and the helper then
// detaches the volume and exits.
package device

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/components/volume"
	"github.com/berth/berth/internal/sleep"
)

// LinkSocket is the name in Manager.Dir of the socket that leads to the appliance's server. The agent listens there.
const LinkSocket = "link"

const controlSuffix = ".control"

// Check returns an error if this machine can have no such devices. Opening these loads their modules.
func Check() error {
	for _, path := range []string{"/dev/fuse", loopControl} {
		file, err := os.OpenFile(path, os.O_RDWR, 0)
		if err != nil {
			return fmt.Errorf("its kernel needs FUSE and loop devices: %w", err)
		}
		file.Close()
	}
	return nil
}

// Manager finds and starts helpers. It keeps nothing in memory, so a new agent has the same devices as the last.
type Manager struct {
	// Dir has the sockets, and is all that a helper sees of the machine. It must be root's alone.
	Dir string
	// Log is the file that the helpers append to.
	Log string
}

// Status is what a helper says of itself.
type Status struct {
	Volume, Session string
	Size            int64
	Block           bool
	// Failure is empty while the device works, or waits for the appliance.
	Failure string
}

// A command is what a helper is asked on its control socket. The answer is a Status.
type command string

const (
	commandStatus command = "status"
	// commandRefresh waits for the appliance to give the volume's size.
	commandRefresh command = "refresh"
	commandExit    command = "exit"
)

// ErrGone reports a helper that has exited.
var ErrGone = errors.New("the process that served the volume has exited")

func (m Manager) ask(ctx context.Context, socket string, what command) (status Status, err error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, unix.ENOENT) {
		_ = os.Remove(socket) // a killed helper has left it
		return status, ErrGone
	} else if err != nil {
		return status, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if err = json.NewEncoder(conn).Encode(what); err == nil {
		err = json.NewDecoder(conn).Decode(&status)
	}
	return status, err
}

func (m Manager) socket(session string) string { return filepath.Join(m.Dir, session+controlSuffix) }

func (m Manager) sockets() []string {
	sockets, _ := filepath.Glob(m.socket("*")) // the pattern is well formed
	return sockets
}

// Status asks the helper of a session.
func (m Manager) Status(ctx context.Context, session string) (Status, error) {
	return m.ask(ctx, m.socket(session), commandStatus)
}

// StopAll ends every helper, so that I/O which waits for the appliance fails and its processes can exit.
func (m Manager) StopAll(ctx context.Context) {
	for _, socket := range m.sockets() {
		_, _ = m.ask(ctx, socket, commandExit) // it exits without an answer
	}
}

// Device is a volume's block device. It lasts at least until Close.
type Device struct {
	Status
	*Loop
	// New is true if nothing has used it yet.
	New bool
}

// Open returns the device that a volume has on this node, and attaches the volume if there is none that works. A device with
// a file system goes with its last mount, and one without stays until Release. Calls for one volume must not overlap.
func (m Manager) Open(ctx context.Context, name string) (*Device, error) {
	for {
		found, err := m.find(ctx, name)
		if err != nil {
			return nil, err
		}
		if found == nil {
			return m.attach(ctx, name)
		}
		if loop, err := FindLoop(found.Session); !errors.Is(err, ErrNoLoop) {
			return &Device{Status: *found, Loop: loop}, err
		}
		// A new session would end this one before its last writes.
		if !sleep.For(ctx, 50*time.Millisecond) {
			return nil, errors.New("the last writes of its previous mount are still waiting for the appliance")
		}
	}
}

func (m Manager) find(ctx context.Context, name string) (*Status, error) {
	for _, socket := range m.sockets() {
		switch status, err := m.ask(ctx, socket, commandStatus); {
		case errors.Is(err, ErrGone):
		case err != nil:
			return nil, fmt.Errorf("ask the process of a volume: %w", err)
		case status.Volume == name && status.Failure == "":
			return &status, nil
		}
	}
	return nil, nil
}

// Grow makes a session's device as large as its volume now is.
func (m Manager) Grow(ctx context.Context, session string) (*Device, error) {
	status, err := m.ask(ctx, m.socket(session), commandRefresh)
	if err != nil {
		return nil, fmt.Errorf("ask for the volume's size: %w", err)
	} else if status.Failure != "" {
		return nil, errors.New(status.Failure)
	}
	loop, err := FindLoop(session)
	if err != nil {
		return nil, err
	}
	if err := unix.IoctlSetInt(int(loop.Fd()), unix.LOOP_SET_CAPACITY, 0); err != nil {
		return nil, errors.Join(fmt.Errorf("resize %s: %w", loop.Name(), err), loop.Close())
	}
	return &Device{Status: status, Loop: loop}, nil
}

func (m Manager) attach(ctx context.Context, name string) (*Device, error) {
	fuse, root, err := mountFUSE()
	if err != nil {
		return nil, fmt.Errorf("make a FUSE file system: %w", err)
	}
	defer unix.Close(root)
	status, err := m.startHelper(ctx, fuse, name)
	if err != nil {
		return nil, err
	}
	// The file has the session's name, by which its loop device is found again.
	file, err := unix.Openat(root, status.Session, unix.O_RDWR|unix.O_DIRECT|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open the volume's FUSE file: %w", err)
	}
	defer unix.Close(file)
	loop, err := newLoop(file, status.Session, !status.Block)
	return &Device{Status: status, Loop: loop, New: true}, err
}

// mountFUSE returns both ends of a new file system: the one that its server reads, and its root directory.
func mountFUSE() (_ *os.File, root int, err error) {
	fd, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, 0, err
	}
	fuse := os.NewFile(uintptr(fd), "/dev/fuse")
	defer func() {
		if err != nil {
			fuse.Close()
		}
	}()
	config, err := unix.Fsopen("fuse", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return nil, 0, err
	}
	defer unix.Close(config)
	options := map[string]string{"fd": strconv.Itoa(fd), "rootmode": "40000", "user_id": "0", "group_id": "0", "max_read": strconv.Itoa(volume.MaxData)}
	for key, value := range options {
		err = errors.Join(err, unix.FsconfigSetString(config, key, value))
	}
	// The kernel uses the file on behalf of any pod's user.
	if err := errors.Join(err, unix.FsconfigSetFlag(config, "allow_other"), unix.FsconfigCreate(config)); err != nil {
		return nil, 0, err
	}
	root, err = unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, 0)
	return fuse, root, err
}

// startHelper gives fuse away, so that the file system fails if the helper exits.
func (m Manager) startHelper(ctx context.Context, fuse *os.File, name string) (status Status, err error) {
	defer fuse.Close()
	log, err := os.OpenFile(m.Log, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return status, err
	}
	defer log.Close()
	cmd := exec.Command("/proc/self/exe", helperArgument, m.Dir, name, rand.Text())
	cmd.Args[0], cmd.Stderr, cmd.ExtraFiles = "berth", log, []*os.File{fuse}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Unshareflags: unix.CLONE_NEWNS}
	answer, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return status, fmt.Errorf("start the volume's process: %w", err)
	}
	keep := context.AfterFunc(ctx, func() { _ = cmd.Process.Kill() })
	err = json.NewDecoder(answer).Decode(&status)
	keep()
	go func() { _ = cmd.Wait() }() // it logs its own end
	if err != nil {
		return status, fmt.Errorf("the volume's process did not start (%w): see %s on the node", err, m.Log)
	} else if status.Failure != "" {
		return status, errors.New(status.Failure)
	}
	return status, nil
}
