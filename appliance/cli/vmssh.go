package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/crypto/ssh"
	"golang.org/x/term"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/api/client"
	"github.com/berth/berth/appliance/internal/guestssh"
	"github.com/berth/berth/internal/sleep"
)

// exitCode ends the program with a remote command's code, and no message.
type exitCode int

func (e exitCode) Error() string { return fmt.Sprint("exit status ", int(e)) }

func (v *vms) ssh() *cobra.Command {
	cmd := &cobra.Command{Use: "ssh [NAME] [-- COMMAND...]", Short: "Log in to a VM, or run a command in it"}
	identity := cmd.Flags().StringP("identity", "i", "", "a private key `file` without a passphrase, in place of the key that Berth keeps")
	user := cmd.Flags().StringP("user", "l", "root", "the `name` to log in as")
	proxy := cmd.Flags().Bool("proxy", false, "only join standard input and output to the guest's sshd, as a ProxyCommand for ssh and scp")
	return withBody(cmd, func(args []string) error {
		name := ""
		if len(args) > 0 && cmd.ArgsLenAtDash() != 0 {
			name, args = args[0], args[1:]
		}
		daemon, c, err := v.find(cmd, name)
		if err != nil {
			return err
		}
		if *proxy {
			output, err := daemon.StreamSSH(cmd.Context(), c, cmd.InOrStdin())
			if err == nil {
				defer output.Close()
				_, err = io.Copy(cmd.OutOrStdout(), output)
			}
			return err
		}
		config, err := sshConfig(cmd, daemon, c, *user, *identity)
		if err != nil {
			return err
		}
		guest, err := dialGuest(cmd.Context(), daemon, c, config)
		if err != nil {
			return err
		}
		defer guest.Close()
		go guestssh.KeepAlive(guest, 5)
		return runSession(cmd, guest, strings.Join(args, " "))
	})
}

func sshConfig(cmd *cobra.Command, daemon *client.Client, c *api.ComputeContract, user, identity string) (*ssh.ClientConfig, error) {
	var private []byte
	var err error
	if identity != "" {
		private, err = readText(cmd, identity, maxUserData)
	} else {
		var key api.SSHKey
		key, err = daemon.SSHKey(cmd.Context(), c)
		private = []byte(key.Private)
	}
	if err != nil {
		return nil, err
	}
	signer, err := ssh.ParsePrivateKey(private)
	if err != nil {
		return nil, fmt.Errorf("read the private key: %w; for one with a passphrase, use ssh with `berth vm ssh --proxy`", err)
	}
	return guestssh.Config(user, signer, c.Status.Contract.HostKeys), nil
}

// dialGuest tries again while the guest's sshd, or its place at its relay, may be yet to come.
func dialGuest(ctx context.Context, daemon *client.Client, c *api.ComputeContract, config *ssh.ClientConfig) (*ssh.Client, error) {
	for began := time.Now(); ; {
		guest, err := shakeHands(ctx, daemon, c, config)
		if err == nil {
			return guest, nil
		}
		away := errors.Is(err, io.EOF) || errors.Is(err, io.ErrClosedPipe) || apierrors.IsServiceUnavailable(err)
		if !away || time.Since(began) > guestssh.StartTimeout {
			return nil, fmt.Errorf("log in to VM %s as %s: %s", c.Name, config.User, printable(err.Error()))
		}
		if !sleep.For(ctx, time.Second) {
			return nil, ctx.Err()
		}
	}
}

func shakeHands(ctx context.Context, daemon *client.Client, c *api.ComputeContract, config *ssh.ClientConfig) (*ssh.Client, error) {
	near, far := net.Pipe()
	output, err := daemon.StreamSSH(ctx, c, far)
	if err != nil {
		return nil, errors.Join(err, near.Close())
	}
	go func() {
		defer output.Close()
		defer far.Close()
		_, _ = io.Copy(far, output) // SSH notices the end of its stream
	}()
	return guestssh.Login(near, config)
}

func runSession(cmd *cobra.Command, guest *ssh.Client, command string) error {
	session, err := guest.NewSession()
	if err != nil {
		return fmt.Errorf("open a session: %w", err)
	}
	defer session.Close()
	session.Stdin, session.Stdout, session.Stderr = cmd.InOrStdin(), cmd.OutOrStdout(), cmd.ErrOrStderr()
	if input := int(os.Stdin.Fd()); command == "" && term.IsTerminal(input) {
		width, height, _ := term.GetSize(int(os.Stdout.Fd()))
		if err := session.RequestPty(cmp.Or(os.Getenv("TERM"), "xterm"), max(height, 1), max(width, 1), nil); err != nil {
			return fmt.Errorf("ask for a terminal: %w", err)
		}
		saved, err := term.MakeRaw(input)
		if err != nil {
			return fmt.Errorf("set up the terminal: %w", err)
		}
		defer term.Restore(input, saved) //nolint:errcheck // nothing is left to do about it
		go followSize(cmd.Context(), session, width, height)
	}
	if command != "" {
		err = session.Run(command)
	} else if err = session.Shell(); err == nil {
		err = session.Wait()
	}
	if exit, ok := errors.AsType[*ssh.ExitError](err); ok {
		return exitCode(exit.ExitStatus())
	} else if errors.As(err, new(*ssh.ExitMissingError)) {
		return errors.New("the connection to the guest was lost: `berth vm list` says whether it still runs")
	}
	return err
}

// followSize looks at the terminal every so often, since Windows has no signal for a change of its size.
func followSize(ctx context.Context, session *ssh.Session, width, height int) {
	for sleep.For(ctx, pollInterval) {
		if w, h, err := term.GetSize(int(os.Stdout.Fd())); err == nil && (w != width || h != height) {
			if width, height = w, h; session.WindowChange(h, w) != nil {
				return
			}
		}
	}
}
