package cli

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	agekeys "filippo.io/age"
	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/berth/berth/appliance/internal/backup"
)

// backupFlags say where a backup goes, and who can read it.
type backupFlags struct {
	cmd                *cobra.Command
	to, recipientsFile string
	recipients         []string
}

func addBackupFlags(cmd *cobra.Command) *backupFlags {
	f := &backupFlags{cmd: cmd}
	cmd.Flags().StringVar(&f.to, "to", "", "the `file` to write, a directory for a file named by the time, or - for standard output")
	cmd.Flags().StringArrayVar(&f.recipients, "recipient", nil, "encrypt to this age public `key`; can be repeated")
	cmd.Flags().StringVar(&f.recipientsFile, "recipients-file", "", "encrypt to the age public keys in this `file`")
	return f
}

func (f *backupFlags) readRecipients() ([]agekeys.Recipient, error) {
	recipients, err := backup.Recipients(f.recipients)
	if err != nil || !f.cmd.Flags().Changed("recipients-file") {
		return recipients, err
	}
	listed, err := backup.ReadRecipients(f.recipientsFile)
	return append(recipients, listed...), err
}

// save returns the file that has all of what open gives, or "-". In a directory, the file's name begins with name.
func (f *backupFlags) save(name string, recipients []agekeys.Recipient, open func() (io.ReadCloser, error)) (string, error) {
	write := backup.Encrypt(recipients, func(to io.Writer) error {
		body, err := open()
		if err != nil {
			return err
		}
		defer body.Close()
		from := &watched{Reader: body}
		if err = backup.Copy(to, from); from.err != nil && f.cmd.Context().Err() == nil {
			return fmt.Errorf("the backup was interrupted (%w): the daemon's log says why; try again", from.err)
		}
		return err
	})
	path, err := destination(f.to, backup.FileName(name, time.Now(), len(recipients) > 0))
	switch {
	case err != nil:
		return "", err
	case path == "-":
		return path, write(f.cmd.OutOrStdout())
	}
	return path, backup.WriteFile(path, write)
}

// destination returns the path that --to means. A backup takes the place of that file, so it must not be a device or a link.
func destination(to, name string) (string, error) {
	switch {
	case to == "":
		return "", errors.New("say where the backup goes with --to FILE, or --to - for standard output")
	case to == "-" && term.IsTerminal(int(os.Stdout.Fd())):
		return "", errors.New("a backup is not text: redirect standard output to a file, and run ssh without -t")
	case to == "-":
		return to, nil
	case strings.Contains(to, "://"):
		return "", errors.New("--to takes a file: for S3, add a schedule under backups in the configuration")
	}
	switch found, err := os.Stat(to); {
	case err != nil:
		return to, nil //nolint:nilerr // writing it says what is wrong, if anything is
	case found.IsDir():
		return filepath.Join(to, name), nil
	case !found.Mode().IsRegular():
		return "", fmt.Errorf("%s is not a file or a directory: use --to - and redirect standard output", to)
	}
	return filepath.EvalSymlinks(to)
}

// A watched reader remembers its failure, which its consumer would mix up with its own.
type watched struct {
	io.Reader
	err error
}

func (w *watched) Read(into []byte) (int, error) {
	n, err := w.Reader.Read(into)
	if err != nil && err != io.EOF {
		w.err = err
	}
	return n, err
}
