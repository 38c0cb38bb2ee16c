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
