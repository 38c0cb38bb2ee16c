//go:build linux

// Package qmp is a client of QEMU's machine protocol.
//
// A guest may have taken over its QEMU, so every answer has a deadline and a size limit. The clients that libraries offer have neither.
package qmp

import (
	"bufio"
	"cmp"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

const maxMessage = 64 << 10

// Monitor is one session with a QEMU.
type Monitor struct {
	conn     *net.UnixConn
	messages *bufio.Scanner
}

// Open starts a session in which all commands must be answered before the deadline. It closes conn if it fails.
func Open(conn *net.UnixConn, deadline time.Time) (*Monitor, error) {
	m := &Monitor{conn: conn, messages: bufio.NewScanner(conn)}
	m.messages.Buffer(nil, maxMessage)
	err := conn.SetDeadline(deadline)
	if err == nil {
		err = m.Run("qmp_capabilities")
	}
	if err != nil {
		m.Close()
		return nil, err
	}
	return m, nil
}

// Close ends the session. QEMU goes on.
func (m *Monitor) Close() { m.conn.Close() }

// Run executes a command that takes no arguments.
func (m *Monitor) Run(command string) error { return m.call(command, struct{}{}, nil, nil) }

// State returns QEMU's run state, such as "running", "paused" or "io-error".
func (m *Monitor) State() (string, error) { return m.status("query-status") }

// MigrationState returns how far an outgoing migration is, such as "active", "completed" or "failed".
func (m *Monitor) MigrationState() (string, error) { return m.status("query-migrate") }

func (m *Monitor) status(command string) (string, error) {
	var result struct{ Status string }
	err := m.call(command, struct{}{}, &result, nil)
	return result.Status, err
}

// MachineClass returns the name of the machine's class, such as "pc-q35-7.2-machine".
func (m *Monitor) MachineClass() (name string, err error) {
	err = m.call("qom-get", map[string]string{"path": "/machine", "property": "type"}, &name, nil)
	return name, err
}

// Export has QEMU write the guest's memory and device state to the stream that it returns.
func (m *Monitor) Export() (*os.File, error) {
	// The default of 128 MiB a second is meant to spare a network.
	if err := m.call("migrate-set-parameters", map[string]int64{"max-bandwidth": 1 << 40}, nil, nil); err != nil {
		return nil, err
	}
	return m.migrate("migrate")
}

// Import has a QEMU that was started with "-incoming defer" read what Export gave from the stream that it returns.
func (m *Monitor) Import() (*os.File, error) { return m.migrate("migrate-incoming") }

func (m *Monitor) migrate(command string) (*os.File, error) {
	const name = "migration"
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("make a socket pair: %w", err)
	}
	defer unix.Close(pair[1]) // QEMU has its own copy
	stream := os.NewFile(uintptr(pair[0]), name)
	err = m.call("getfd", map[string]string{"fdname": name}, nil, unix.UnixRights(pair[1]))
	if err == nil {
		err = m.call(command, map[string]string{"uri": "fd:" + name}, nil, nil)
	}
	if err != nil {
		stream.Close()
		return nil, err
	}
	return stream, nil
}

func (m *Monitor) call(command string, arguments, result any, rights []byte) error {
	request, err := json.Marshal(struct {
		Execute   string `json:"execute"`
		Arguments any    `json:"arguments"`
	}{command, arguments})
	if err == nil {
		_, _, err = m.conn.WriteMsgUnix(request, rights, nil)
	}
	if err == nil {
		err = m.read(result)
	}
	if err != nil {
		return fmt.Errorf("QEMU's command %s: %w", command, err)
	}
	return nil
}

// read skips the greeting and events, which are neither a result nor an error.
func (m *Monitor) read(result any) error {
	for m.messages.Scan() {
		var message struct {
			Return json.RawMessage
			Error  *struct{ Desc string }
		}
		switch err := json.Unmarshal(m.messages.Bytes(), &message); {
		case err != nil:
			return err
		case message.Error != nil:
			return fmt.Errorf("%.300q", message.Error.Desc)
		case message.Return != nil && result != nil:
			return json.Unmarshal(message.Return, result)
		case message.Return != nil:
			return nil
		}
	}
	return cmp.Or(m.messages.Err(), net.ErrClosed)
}
