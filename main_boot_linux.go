package main

import "github.com/spf13/cobra"

func bootRole() {}

func bootCommands() []*cobra.Command { return nil }
