//go:build !linux

package main

import "github.com/spf13/cobra"

// Elsewhere than on Linux, Berth is only a client.

func roles() {}

func platformCommands() []*cobra.Command { return nil }
