//go:build linux

package system

import (
	"bufio"
	"io"
	"os"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/berth/berth/init/internal/control"
)

func recoveryKey() *cobra.Command {
	request := control.Request{Action: control.RecoveryKey}
	cmd := plain(request.Action, "Make the encrypted data's recovery key, and print it once")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := send(cmd, request, nil); err != nil {
			return err
		}
		cmd.PrintErrln("Keep this key away from the machine. It is stored nowhere, and cannot be shown again.")
		return nil
	}
	cmd.Flags().BoolVar(&request.Force, "replace", false, "void the recovery key that was made before")
	return cmd
}

func unlock() *cobra.Command {
	cmd := plain(control.Unlock, "Open encrypted data that the TPM did not, with the recovery key from standard input")
	cmd.Example = "  ssh berth@HOST system unlock < recovery-key.txt"
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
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
		return send(cmd, control.Request{Action: control.Unlock, Target: string(typed)}, nil)
	}
	return cmd
}
