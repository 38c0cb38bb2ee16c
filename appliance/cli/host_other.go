//go:build !linux

package cli

import "github.com/spf13/cobra"

func (*app) hostCommands() []*cobra.Command { return nil }

func machineCommands() []*cobra.Command { return nil }

func (*app) applianceHostCommands() []*cobra.Command { return nil }
