package cli

import (
	"fmt"
	"os"
	"strings"

	"github.com/moby/go-archive/compression"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
)

func (c *clusters) loadImage() *cobra.Command {
	cmd := c.named("load-image NAME FILE", "Give a cluster's present and future nodes the images in an archive")
	cmd.Long = cmd.Short + `.

FILE is a Docker or an OCI archive, perhaps compressed, or - for standard input.`
	name := cmd.Flags().String("name", "", "the image's `name`, for an archive that has one image and gives it none")
	return c.onTarget(cmd, func(t target, args []string) error {
		archive := cmd.InOrStdin()
		if args[0] != "-" {
			file, err := os.Open(args[0])
			if err != nil {
				return fmt.Errorf("%w; `docker save IMAGE --output FILE` writes an archive", err)
			}
			defer file.Close()
			archive = file
		}
		plain, err := compression.DecompressStream(archive)
		if err != nil {
			return fmt.Errorf("read %s: %w", args[0], err)
		}
		defer plain.Close()
		image, err := t.daemon.LoadImage(cmd.Context(), t.Cluster, plain, *name)
		if err != nil {
			return err
		}
		return say(cmd, "cluster %s has %s", t.Name, printable(strings.Join(image.Names, ", ")))
	})
}

func (c *clusters) images() *cobra.Command {
	cmd := c.named("images NAME", "List the images that were loaded for a cluster")
	output := addOutput(cmd)
	return c.onTarget(cmd, func(t target, _ []string) error {
		list, err := t.daemon.Images(cmd.Context(), t.Cluster)
		if err != nil {
			return err
		}
		rows := table{{"IMAGES", "SIZE", "AGE"}}
		for _, image := range list.Items {
			rows.add(strings.Join(image.Names, ", "), humanize.IBytes(uint64(image.Size)), age(image.LoadedAt))
		}
		return output.print(cmd, list, rows)
	})
}

func (c *clusters) unloadImage() *cobra.Command {
	cmd := c.named("unload-image NAME IMAGE", "Remove the archive that holds an image; nodes that have it keep it")
	return c.onTarget(cmd, func(t target, args []string) error {
		if err := t.daemon.UnloadImage(cmd.Context(), t.Cluster, args[0]); err != nil {
			return err
		}
		return say(cmd, "cluster %s no longer gives its nodes %s", t.Name, args[0])
	})
}
