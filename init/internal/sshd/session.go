//go:build linux

package sshd

import (
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"

	"github.com/creack/pty"
	"github.com/kballard/go-shellquote"
	"golang.org/x/crypto/ssh"

	"github.com/berth/berth/init/internal/reaper"
)

// refusedCode is what a shell returns for a command that it cannot run.
const refusedCode = 126

// A session runs one command.
type session struct {
	options Options
	log     *slog.Logger
	conn    ssh.ConnMetadata
	channel ssh.Channel
	// size is nil unless the client asked for a terminal.
	size  *pty.Winsize
	child *reaper.Child
}

func (s *session) serve(requests <-chan *ssh.Request) {
	started := false
	for request := range requests {
		var command struct{ Line string }
		var terminal struct {
			Name                         string
			Columns, Rows, Width, Height uint32
			Modes                        string
		}
		switch {
		case started:
		case request.Type == "pty-req" && ssh.Unmarshal(request.Payload, &terminal) == nil:
			s.size = &pty.Winsize{Cols: uint16(terminal.Columns), Rows: uint16(terminal.Rows)}
			_ = request.Reply(true, nil)
			continue
		case request.Type == "shell", request.Type == "exec" && ssh.Unmarshal(request.Payload, &command) == nil:
			started = true
			_ = request.Reply(true, nil)
			if err := s.start(command.Line); err != nil {
				fmt.Fprintf(s.channel.Stderr(), "berth: %v\r\n", err)
				s.exit(refusedCode)
			}
			continue
		}
		_ = request.Reply(false, nil)
	}
	// The client has gone.
	if s.child != nil {
		s.child.Signal(syscall.SIGHUP)
	}
	s.channel.Close()
}

// arguments splits a command as a shell would, and expands nothing.
func arguments(line string) ([]string, error) {
	args, err := shellquote.Split(line)
	if err != nil {
		return nil, fmt.Errorf("cannot read the command: %w", err)
	}
	if len(args) > 0 && args[0] == "berth" {
		args = args[1:]
	}
	if len(args) == 0 {
		return nil, fmt.Errorf("this machine has no shell: give a command, as in `ssh %s@HOST status`, or `help` for the list", User)
	}
	return args, nil
}

func (s *session) start(line string) error {
	args, err := arguments(line)
	if err == nil {
		err = s.options.Refuse(args)
	}
	if err != nil {
		return err
	}
	// The rest of the line may hold a secret.
	s.log.Info("a command was run", "command", fmt.Sprintf("%.20s", args[0]))

	ours, theirs, err := s.streams()
	if err != nil {
		return fmt.Errorf("connect the command: %w", err)
	}
	s.child, err = s.options.Reaper.Start(reaper.Command{
		Args:     append([]string{s.options.Program}, args...),
		Env:      append(slices.Clone(s.options.Env), "SSH_CONNECTION="+endpoint(s.conn.RemoteAddr())+" "+endpoint(s.conn.LocalAddr())),
		Files:    theirs,
		Terminal: s.size != nil,
	})
	closeAll(theirs)
	if err != nil {
		closeAll(ours)
		return err
	}
	go s.relay(ours)
	return nil
}

// streams returns both ends of standard input, output and error. A terminal has one for all three.
func (s *session) streams() (ours, theirs [3]*os.File, err error) {
	if s.size != nil {
		master, terminal, err := pty.Open()
		if err != nil {
			return ours, theirs, err
		}
		_ = pty.Setsize(master, s.size) // without a size it still works
		return [3]*os.File{master, master}, [3]*os.File{terminal, terminal, terminal}, nil
	}
	theirs[0], ours[0], err = os.Pipe()
	for i := 1; i < 3 && err == nil; i++ {
		ours[i], theirs[i], err = os.Pipe()
	}
	if err != nil {
		closeAll(ours)
		closeAll(theirs)
	}
	return ours, theirs, err
}

// relay ignores errors of the copies: each means that one side has hung up.
func (s *session) relay(ours [3]*os.File) {
	go func() {
		_, _ = io.Copy(ours[0], s.channel)
		if s.size == nil {
			ours[0].Close()
		}
	}()
	var outputs sync.WaitGroup
	for from, to := range map[*os.File]io.Writer{ours[1]: s.channel, ours[2]: s.channel.Stderr()} {
		if from != nil {
			outputs.Go(func() {
				_, _ = io.Copy(to, from)
				if s.size == nil {
					from.Close()
				}
			})
		}
	}
	outputs.Wait()
	s.exit(s.child.Wait())
	closeAll(ours)
}

func (s *session) exit(code int) {
	_ = s.channel.CloseWrite()
	_, _ = s.channel.SendRequest("exit-status", false, ssh.Marshal(struct{ Code uint32 }{uint32(code)}))
	s.channel.Close()
}

// endpoint writes an address as OpenSSH does in SSH_CONNECTION.
func endpoint(address net.Addr) string {
	host, port, _ := net.SplitHostPort(address.String())
	return host + " " + port
}

func closeAll(files [3]*os.File) {
	for _, file := range files {
		if file != nil {
			file.Close()
		}
	}
}
