package cli

import (
	"io"

	"github.com/spf13/cobra"
)

func (a *app) applianceCommand() *cobra.Command {
	return group("appliance", "Back up and restore all that this Berth has", append([]*cobra.Command{a.applianceBackup()}, a.applianceHostCommands()...)...)
}

func (a *app) applianceBackup() *cobra.Command {
	cmd := command("backup --to FILE", "Write every cluster, volume, image, key and identity into one file")
	cmd.Long = cmd.Short + `.

The appliance goes on serving, and no cluster is woken. Sold guests and local volumes are left out. Whoever can read the file
can be this appliance, so encrypt it with --recipient, and keep it on another machine.`
	flags := addBackupFlags(cmd)
	return withBody(cmd, func([]string) error {
		recipients, err := flags.readRecipients()
		if err != nil {
			return err
		}
		daemon, err := a.connect(cmd)
		if err != nil {
			return err
		}
		path, err := flags.save("appliance", recipients, func() (io.ReadCloser, error) { return daemon.ApplianceBackup(cmd.Context()) })
		if err != nil {
			return err
		}
		if err := daemon.ApplianceBackedUp(cmd.Context()); err != nil {
			cmd.PrintErrln("the backup is good, but the status does not show it:", err)
		}
		if path == "-" {
			return nil
		}
		return say(cmd, "the appliance is backed up to %s", path)
	})
}
