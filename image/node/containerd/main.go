//go:build linux

// Containerd is containerd with only the plugins that nodes use. As `containerd ctr` it is containerd's client, which
// would otherwise be a second program with much of the same code.
package main

import (
	"context"
	"log"
	"os"

	"github.com/containerd/containerd/v2/cmd/containerd/command"
	"github.com/containerd/containerd/v2/cmd/ctr/app"
	"github.com/urfave/cli/v3"
)

func main() {
	program, args := command.App(), os.Args
	if len(args) > 1 && args[1] == "ctr" {
		program, args = client(), args[1:]
	}
	if root := os.Getenv("BERTH_LAYERS"); root != "" {
		shareLayers(root)
	}
	if err := program.Run(context.Background(), args); err != nil {
		log.New(os.Stderr, "", 0).Fatalf("%s: %v", program.Name, err)
	}
}

// client imports images by itself unless it is told otherwise, as the client of containerd 1.7 did. Only then does it
// print their names in the form that node agents read.
func client() *cli.Command {
	ctr := app.New()
	for _, flag := range ctr.Command("images").Command("import").Flags {
		if local, ok := flag.(*cli.BoolFlag); ok && local.Name == "local" {
			local.Value = true
		}
	}
	return ctr
}
