// Package image prepares Berth's disk image on the operator's computer: it adds first-boot data, and writes the
// image to a disk. It builds on Linux, macOS and Windows. The other files in its directory are mkosi's inputs.
package image

import (
	"errors"

	"github.com/spf13/cobra"
)

// Command returns `berth image`.
func Command() *cobra.Command {
	command := &cobra.Command{
		Use:   "image",
		Short: "Add first-boot data to the image, and write it to a disk",
		Args:  cobra.NoArgs,
		RunE:  func(command *cobra.Command, _ []string) error { return command.Help() },
	}
	command.AddCommand(seedCommand(), flashCommand())
	return command
}

func (s *seedPaths) addFlags(command *cobra.Command) {
	command.Flags().StringVar(&s.networkConfig, "network-config", "", "cloud-init network-config `FILE`, version 1 or 2 (default: DHCP)")
	command.Flags().StringVar(&s.metaData, "meta-data", "", "cloud-init meta-data `FILE`")
	command.Flags().StringVar(&s.signingKey, "sign", "", "sign the seed with this SSH `KEY`, as a machine with encrypted data asks")
}

// expect is cobra.ExactArgs with a message that shows what is missing.
func expect(count int) cobra.PositionalArgs {
	return func(command *cobra.Command, args []string) error {
		if len(args) != count {
			return errors.New("expected: " + command.UseLine())
		}
		return nil
	}
}

func seedCommand() *cobra.Command {
	var paths seedPaths
	var image, output string
	command := &cobra.Command{
		Use:   "seed USER-DATA (--image IMAGE | --output FILE)",
		Short: "Check user data, and put it into an image or a new seed disk",
		Example: "  berth image seed user-data.yaml --image berth.raw\n" +
			"  berth image seed user-data.yaml --network-config network.yaml --output seed.img",
		Args: expect(1),
		RunE: func(command *cobra.Command, args []string) error {
			if (image == "") == (output == "") {
				return errors.New("give either --image, to seed an image or a flashed disk, or --output, to make a seed disk")
			}
			paths.userData = args[0]
			files, err := paths.read(command.Context(), command.ErrOrStderr())
			if err != nil {
				return err
			}
			if output != "" {
				return makeSeedDisk(output, files, command.OutOrStdout())
			}
			return seedImage(image, files, command.OutOrStdout())
		},
	}
	command.Flags().StringVar(&image, "image", "", "the `IMAGE`, or a disk that it was flashed to, whose seed is replaced")
	command.Flags().StringVar(&output, "output", "", "the `FILE` to write a cidata disk to")
	paths.addFlags(command)
	return command
}

func flashCommand() *cobra.Command {
	var paths seedPaths
	var yes bool
	var sectorSize int
	command := &cobra.Command{
		Use:     "flash IMAGE DISK",
		Short:   "Write an image to a disk, and read it back",
		Long:    "Write an image (.raw, .zst, .gz or .xz) to a whole disk, and read it back. All that the disk holds is erased.",
		Example: "  berth image flash berth.raw /dev/sdb --user-data user-data.yaml",
		Args:    expect(2),
		RunE: func(command *cobra.Command, args []string) (err error) {
			job := flashJob{image: args[0], disk: args[1], sectorSize: sectorSize, out: command.OutOrStdout(), log: command.ErrOrStderr()}
			if !yes {
				job.answers = command.InOrStdin()
			}
			if paths.userData != "" {
				job.seed, err = paths.read(command.Context(), job.log)
			} else if paths != (seedPaths{}) {
				err = errors.New("--network-config, --meta-data and --sign replace the image's whole seed: give --user-data too")
			}
			if err != nil {
				return err
			}
			return job.run(command.Context())
		},
	}
	command.Flags().StringVar(&paths.userData, "user-data", "", "seed the disk from this `FILE`, and leave the image as it is")
	command.Flags().IntVar(&sectorSize, "sector-size", 0, "for a file that a virtual machine will use as a disk, that disk's logical sector size: 512 or 4096 `BYTES`")
	command.Flags().BoolVarP(&yes, "yes", "y", false, "erase the disk without asking")
	paths.addFlags(command)
	return command
}
