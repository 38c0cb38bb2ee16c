package cli

import (
	"bufio"
	"compress/gzip"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
)

func (c *clusters) loadImage() *cobra.Command {
	cmd := c.named("load-image NAME FILE", "Give a cluster's present and future nodes the images in an archive")
	cmd.Long = cmd.Short + `.

FILE is what "docker save" or "podman save" writes, perhaps gzipped, or - for standard input. A pod uses such an image
if its tag is not "latest", or if its imagePullPolicy is IfNotPresent or Never.`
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
		archive, err := gunzip(archive)
		if err != nil {
			return fmt.Errorf("read %s: %w", args[0], err)
		}
		image, err := t.daemon.LoadImage(cmd.Context(), t.Cluster, archive)
		if err != nil {
			return err
		}
		return say(cmd, "cluster %s has %s", t.Name, printable(strings.Join(image.Names, ", ")))
	})
}

// gunzip takes what `docker save | gzip` wrote, as `docker load` does.
func gunzip(archive io.Reader) (io.Reader, error) {
	buffered := bufio.NewReader(archive)
	switch magic, err := buffered.Peek(2); {
	case err != nil && err != io.EOF:
		return nil, err
	case string(magic) == "\x1f\x8b":
		return gzip.NewReader(buffered)
	}
	return buffered, nil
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
