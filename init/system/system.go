//go:build linux

// Package system holds the commands that exist for a machine that runs the image: `system` and `kubeconfig`.
package system

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/berth/berth/init/internal/bundle"
	"github.com/berth/berth/init/internal/control"
	"github.com/berth/berth/init/internal/paths"
	"github.com/berth/berth/internal/bounded"
)

// Commands returns the commands, for the root of the command line.
func Commands() []*cobra.Command {
	system := &cobra.Command{
		Use:   "system",
		Short: "Manage a machine that runs Berth's image",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	system.AddCommand(
		command(&control.Request{Action: control.Status}, "Print what the console shows"),
		command(&control.Request{Action: control.Reboot}, "Stop everything and restart the machine"),
		command(&control.Request{Action: control.PowerOff}, "Stop everything and turn the machine off"),
		command(&control.Request{Action: control.AcceptOutdated}, "Start from a mirror's disk that is out of date, and lose what was written since"),
		restartDaemon(), install(), mirror(), update(), rollback(), recoveryKey(), unlock(), restore(), reset(), supportBundle())
	return []*cobra.Command{system, kubeconfig()}
}

func send(cmd *cobra.Command, request control.Request) error {
	text, err := control.Call(cmd.Context(), paths.Socket, request, printProgress(cmd))
	if err != nil {
		return err
	}
	_, err = fmt.Fprintln(cmd.OutOrStdout(), text)
	return err
}

// printProgress prints each step, and each tenth of it.
func printProgress(cmd *cobra.Command) control.Progress {
	shown := ""
	return func(step string, percent int) {
		if percent >= 0 {
			step = fmt.Sprintf("%s: %d%%", step, percent/10*10)
		}
		if step != shown {
			shown = step
			cmd.PrintErrln(step)
		}
	}
}

func machineStatus(cmd *cobra.Command) (string, error) {
	return control.Call(cmd.Context(), paths.Socket, control.Request{Action: control.Status}, nil)
}

// command returns a command that sends a request, which its flags may change first.
func command(request *control.Request, short string) *cobra.Command {
	return &cobra.Command{
		Use:   string(request.Action),
		Short: short,
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return send(cmd, *request) },
	}
}

func restartDaemon() *cobra.Command {
	request := control.Request{Action: control.RestartDaemon}
	cmd := command(&request, "Restart the daemon, and the clusters with it")
	cmd.Flags().BoolVar(&request.Force, "kill", false, "kill the daemon alone; the next one adopts the clusters' processes")
	return cmd
}

func install() *cobra.Command {
	return diskCommand(control.Install, "Copy the running image and its seed to a disk")
}

func mirror() *cobra.Command {
	return diskCommand(control.Mirror, "Mirror the data on a second disk, which takes a restart, or replace a mirror's lost disk")
}

// diskCommand returns a command that takes over a whole disk.
func diskCommand(action control.Action, short string) *cobra.Command {
	request := control.Request{Action: action}
	cmd := command(&request, short)
	cmd.Use, cmd.Args = string(action)+" DISK", cobra.ExactArgs(1)
	cmd.Example = fmt.Sprintf("  ssh berth@HOST system %s /dev/nvme0n1", action)
	cmd.PreRun = func(_ *cobra.Command, args []string) { request.Target = args[0] }
	cmd.Flags().BoolVar(&request.Force, "wipe", false, "erase the disk even if it holds something")
	return cmd
}

func recoveryKey() *cobra.Command {
	request := control.Request{Action: control.RecoveryKey}
	cmd := command(&request, "Make the encrypted data's recovery key, and print it once")
	cmd.PostRun = func(cmd *cobra.Command, _ []string) {
		cmd.PrintErrln("Keep this key away from the machine. It is stored nowhere, and cannot be shown again.")
	}
	cmd.Flags().BoolVar(&request.Force, "replace", false, "void the recovery key that was made before")
	return cmd
}

func unlock() *cobra.Command {
	request := control.Request{Action: control.Unlock}
	cmd := command(&request, "Open encrypted data that the TPM did not, with the recovery key from standard input")
	cmd.Example = "  ssh berth@HOST system unlock < recovery-key.txt"
	cmd.PreRunE = func(cmd *cobra.Command, _ []string) error {
		if _, err := machineStatus(cmd); err != nil {
			return err
		}
		// What cannot be read is no key, and PID 1 says so.
		var typed []byte
		if term.IsTerminal(int(os.Stdin.Fd())) {
			cmd.PrintErr("Recovery key: ")
			typed, _ = term.ReadPassword(int(os.Stdin.Fd()))
			cmd.PrintErrln()
		} else {
			typed, _ = bufio.NewReader(io.LimitReader(cmd.InOrStdin(), 256)).ReadBytes('\n')
		}
		request.Target = string(typed)
		return nil
	}
	return cmd
}

func restore() *cobra.Command {
	request := control.Request{Action: control.Restore}
	cmd := command(&request, "Restore the encrypted backup that the seed names, with the age key from standard input")
	cmd.Example = "  ssh berth@HOST system restore < backup-key.txt"
	cmd.PreRunE = func(cmd *cobra.Command, _ []string) error {
		if _, err := machineStatus(cmd); err != nil {
			return err
		} else if term.IsTerminal(int(os.Stdin.Fd())) {
			return errors.New("redirect standard input from the key's file, and run ssh without -t")
		}
		key, err := bounded.Read("the key", cmd.InOrStdin(), 16<<10)
		request.Target = string(key)
		return err
	}
	return cmd
}

func reset() *cobra.Command {
	return &cobra.Command{
		Use:     "reset",
		Short:   "Erase every cluster and key, and restart as at a first boot",
		Example: "  echo HOSTNAME | ssh berth@HOST system reset",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if _, err := machineStatus(cmd); err != nil {
				return err
			}
			name, err := os.Hostname()
			if err != nil {
				return err
			}
			cmd.PrintErrf("This erases every cluster and key on %s. Type the machine's name to go on: ", name)
			typed, _ := bufio.NewReader(io.LimitReader(cmd.InOrStdin(), 256)).ReadString('\n')
			return send(cmd, control.Request{Action: control.Reset, Target: strings.TrimSpace(typed)})
		},
	}
}

func supportBundle() *cobra.Command {
	return &cobra.Command{
		Use:     "support-bundle",
		Short:   "Write logs and state, without secrets, to standard output as a .tar.gz",
		Example: "  ssh berth@HOST system support-bundle > bundle.tar.gz",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			status, err := machineStatus(cmd)
			if err != nil {
				return err
			}
			if term.IsTerminal(int(os.Stdout.Fd())) {
				return errors.New("the bundle is an archive: redirect it to a file, and run ssh without -t")
			}
			return bundle.Write(cmd.Context(), cmd.OutOrStdout(), status)
		},
	}
}
