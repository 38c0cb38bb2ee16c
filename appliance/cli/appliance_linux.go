package cli

import (
	"log/slog"

	agekeys "filippo.io/age"
	"github.com/spf13/cobra"

	"github.com/berth/berth/appliance/daemon"
	"github.com/berth/berth/appliance/internal/backup"
)

func (a *app) applianceHostCommands() []*cobra.Command {
	cmd := command("restore --from FILE", "Fill an empty state directory from an appliance's backup")
	cmd.Long = cmd.Short + `.

Run it before the daemon's first start, and only once the original is gone. Addresses, Ingress names, kubeconfigs and DIDs are
then the same. All that happened since the backup is lost, revocations too. Without --config, the configuration is the backup's.`
	from := cmd.Flags().String("from", "", "the backup `file`, or - for standard input")
	identityFile := cmd.Flags().String("identity", "", "the `file` with the age secret key of an encrypted backup")
	return []*cobra.Command{a.onHost(cmd, func(options daemon.Options) error {
		file, err := openBackup(cmd, *from)
		if err != nil {
			return err
		}
		defer file.Close()
		var identities []agekeys.Identity
		if *identityFile != "" {
			if identities, err = backup.ReadIdentities(*identityFile); err != nil {
				return err
			}
		}
		plain, err := backup.Decrypt(file, identities)
		if err != nil {
			return err
		}
		options.Log = slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), &slog.HandlerOptions{Level: slog.LevelWarn}))
		done, err := daemon.Restore(cmd.Context(), options, plain)
		if err != nil {
			return err
		}
		if done.KeptDatabases {
			cmd.PrintErrln("note: the external PostgreSQL still has this appliance's databases, which were kept as they are")
		} else {
			cmd.PrintErrf("warning: each kubeconfig, token and account that was revoked after %s is valid again: revoke those once more\n", moment(done.TakenAt))
		}
		if done.KeptVolumes > 0 {
			cmd.PrintErrf("note: %d volumes were still in volumes.dir, and were kept as they are\n", done.KeptVolumes)
		}
		return say(cmd, "appliance %s is restored as of %s; clusters: %d", done.Appliance, moment(done.TakenAt), done.Clusters)
	})}
}
