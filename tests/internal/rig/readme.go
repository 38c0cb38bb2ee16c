//go:build linux

package rig

import (
	"os"
	"regexp"
	"strings"
	"testing"
)

// ReadmeBlocks returns the README's blocks of code in one language, without the indentation of a list.
func ReadmeBlocks(t testing.TB, language string) []string { return Blocks(t, "README.md", language) }

// Blocks is ReadmeBlocks for any page.
func Blocks(t testing.TB, path, language string) (blocks []string) {
	t.Helper()
	page, err := os.ReadFile("../../" + path)
	Check(t, err)
	for _, match := range regexp.MustCompile("(?ms)^( *)```"+language+"(\n.*?)\n *```").FindAllStringSubmatch(string(page), -1) {
		blocks = append(blocks, strings.ReplaceAll(match[2], "\n"+match[1], "\n")[1:]+"\n")
	}
	return blocks
}
