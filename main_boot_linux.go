package main

import (
	"github.com/spf13/cobra"

	"github.com/berth/berth/init/boot"
	"github.com/berth/berth/init/system"
)

// bootRole returns unless this process is the image's init.
func bootRole() {
	if boot.IsInit() {
		boot.Run(version)
	}
}

func bootCommands() []*cobra.Command { return system.Commands() }
