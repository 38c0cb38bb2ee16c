package cli

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	agekeys "filippo.io/age"
	"github.com/spf13/cobra"
	"golang.org/x/term"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/api/client"
	"github.com/berth/berth/appliance/internal/backup"
)

func (c *clusters) backup() *cobra.Command {
	cmd := c.named("backup NAME --to FILE", "Write a cluster's objects, keys, vault and volumes into one file")
	cmd.Long = cmd.Short + `.

The cluster goes on serving, and one that is stopped or asleep stays so. Its volumes are saved as a power cut at one
instant would leave them. Whoever can read the file has the cluster's keys, Secrets and data, so encrypt it with
--recipient unless it stays on this machine.`
	flags := addBackupFlags(cmd)
	withoutVolumes := cmd.Flags().Bool("without-volumes", false, "leave out the data of the cluster's volumes")
	return c.onTarget(cmd, func(t target, _ []string) error { return t.backUp(flags, *withoutVolumes) })
}

func (t target) backUp(flags *backupFlags, withoutVolumes bool) error {
	began, open := time.Now(), t.daemon.Backup
	if withoutVolumes {
		open = t.daemon.BackupWithoutVolumes
	}
	recipients, err := flags.readRecipients()
	if err != nil {
		return err
	}
	path, err := flags.save(t.Name, recipients, func() (io.ReadCloser, error) { return open(t.cmd.Context(), t.Cluster) })
	if err != nil {
		return err
	}
	if withoutVolumes && len(t.Status.Volumes) > 0 {
		t.cmd.PrintErrln("the backup has no volumes, so the cluster's status does not count it")
	} else if t.daemon.Scoped() {
		t.cmd.PrintErrln("the cluster's status counts only the operator's backups")
	} else if err := t.daemon.BackedUp(t.cmd.Context(), t.Cluster, began); err != nil {
		t.cmd.PrintErrln("the backup is good, but the cluster's status does not show it:", err)
	}
	if path == "-" {
		return nil
	}
	return say(t.cmd, "cluster %s is backed up to %s", t.Name, path)
}

func (c *clusters) restore() *cobra.Command {
	cmd := c.named("restore NAME --from FILE", "Make a cluster from a backup, or take one back to its backup")
	cmd.Long = cmd.Short + `.

If NAME is the cluster that the backup was taken of, all that was written to it since is lost, and its URL,
kubeconfigs and nodes go on working. The volumes that the backup has replace the present ones, and the others are
kept. Another cluster of that name is left alone. Under a new name, the cluster gets keys of its own.

A schedule's backup of a cluster with volumes needs the folder of chunks that lies beside it.`
	flags := addWait(cmd, "it is Ready")
	yes := addConsent(cmd)
	from := cmd.Flags().String("from", "", "the backup `file`, or - for standard input")
	keepKeys := cmd.Flags().Bool("keep-keys", false, "keep the backup's keys and kubeconfigs under a new name, so that the two clusters take each other's tokens")
	localNodes := cmd.Flags().Int32("local-nodes", 0, "the `number` of local nodes of a new cluster, which must be given if the backup's had any")
	identityFile := cmd.Flags().String("identity", "", "the `file` with the age secret key of an encrypted backup")
	return withBody(cmd, func(args []string) error {
		if err := api.CheckName(args[0]); err != nil {
			return err
		}
		var identities []agekeys.Identity
		var daemon *client.Client
		send := func(deleteVolumes bool) (*api.Cluster, error) {
			file, err := openBackup(cmd, *from)
			if err != nil {
				return nil, err
			}
			defer file.Close()
			if *identityFile != "" && identities == nil {
				if identities, err = backup.ReadIdentities(*identityFile); err != nil {
					return nil, err
				}
			}
			decrypted, err := backup.Decrypt(file, identities)
			if err != nil {
				return nil, err
			}
			plain, err := backup.Assemble(decrypted, folderOf(*from), identities)
			if err != nil {
				return nil, err
			}
			defer plain.Close()
			if daemon, err = c.connect(cmd); err != nil {
				return nil, err
			}
			request := api.RestoreRequest{Name: args[0], Owner: c.owner, DeleteVolumes: deleteVolumes, KeepKeys: *keepKeys}
			if cmd.Flags().Changed("local-nodes") {
				request.LocalNodes = localNodes
			}
			return daemon.Restore(cmd.Context(), request, plain)
		}
		cluster, err := send(bool(*yes))
		if loss := lossOfRestore(err); loss != "" {
			if err = yes.confirm(cmd, loss); err == nil {
				cluster, err = send(true)
			}
		}
		if failed, ok := errors.AsType[*url.Error](err); ok && errors.Is(err, backup.ErrInvalid) {
			return failed.Err // the request's address is of no interest
		} else if err != nil {
			return err
		}
		return target{Cluster: cluster, cmd: cmd, daemon: daemon}.finish(flags, "restored", api.ReasonServing)
	})
}

// lossOfRestore says what the daemon wants consent for, if that is why it has refused.
func lossOfRestore(refused error) string {
	var losses []string
	if cause, ok := apierrors.StatusCause(refused, api.ReasonVolumesAtRisk); ok {
		losses = append(losses, "this destroys the only copy of these volumes: "+printable(cause.Message))
	}
	if cause, ok := apierrors.StatusCause(refused, api.CauseVolumesReplaced); ok {
		losses = append(losses, "this replaces these volumes with the backup's, so all that was written to them since is lost: "+
			printable(cause.Message)+"; the appliance keeps the cluster's other volumes")
	}
	return strings.Join(losses, "; ")
}

// folderOf returns the directory in which a backup lies. Standard input has none.
func folderOf(from string) string {
	if path, err := filepath.EvalSymlinks(from); err == nil && from != "-" {
		return filepath.Dir(path)
	}
	return ""
}

func openBackup(cmd *cobra.Command, from string) (io.ReadCloser, error) {
	switch {
	case from == "":
		return nil, errors.New("name the backup with --from FILE, or --from - for standard input")
	case from == "-" && term.IsTerminal(int(os.Stdin.Fd())):
		return nil, errors.New("a backup is not text: redirect standard input from a file, and run ssh without -t")
	case from == "-":
		return io.NopCloser(cmd.InOrStdin()), nil
	case strings.Contains(from, "://"):
		return nil, errors.New("--from takes a file: fetch the backup with an S3 client first, or pipe it into --from -")
	}
	if found, err := os.Stat(from); err == nil && found.IsDir() {
		return nil, fmt.Errorf("%s is a directory: name one of the backups in it", from)
	}
	return os.Open(from)
}

func describeBackups(t *table, backups api.BackupStatus) {
	if at := backups.LastAt; at != nil {
		t.add("last backup", fmt.Sprintf("%s, %s ago", moment(at.Time), age(at.Time)))
	}
	if daily := backups.Daily; daily.LastAt != nil {
		t.add("daily backup", fmt.Sprintf("%s ago, without volumes, to %s", age(daily.LastAt.Time), daily.Location))
	}
	for _, name := range slices.Sorted(maps.Keys(backups.Schedules)) {
		if s := backups.Schedules[name]; s.LastAt != nil {
			t.add("schedule", fmt.Sprintf("%s, %s ago, to %s", name, age(s.LastAt.Time), s.Location))
		}
	}
}
