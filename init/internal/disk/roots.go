//go:build linux

package disk

import (
	"context"
	"fmt"
	"io"
	"strings"

	"github.com/diskfs/go-diskfs/partition/gpt"
	"github.com/dustin/go-humanize"
)

// A Root is a root file system and its hash tree, each with the UUID that the root hash gives its partition.
type Root struct {
	UUID, TreeUUID string
	Data, Tree     *io.SectionReader
}

// pair returns the partitions of root "a" or "b".
func (d *Disk) pair(letter string) (root, tree *gpt.Partition, err error) {
	if root, tree = d.named("berth-root-"+letter), d.named("berth-verity-"+letter); root == nil || tree == nil {
		return nil, nil, fmt.Errorf("%s does not have Berth's two roots: flash the image again", d.Path)
	}
	return root, tree, nil
}

// idle returns the pair that the root with the given UUID is not in.
func (d *Disk) idle(active string) (root, tree *gpt.Partition, err error) {
	if root, tree, err = d.pair("a"); err == nil && strings.EqualFold(root.GUID, active) {
		return d.pair("b")
	}
	return root, tree, err
}

// CheckRoom returns an error unless a root and a tree of these sizes fit beside the root with the UUID active.
func (d *Disk) CheckRoom(active string, rootSize, treeSize int64) error {
	root, tree, err := d.idle(active)
	if err == nil && (rootSize > root.GetSize() || treeSize > tree.GetSize()) {
		return fmt.Errorf("its root of %s does not fit this disk's partition of %s: flash its image instead",
			humanize.IBytes(uint64(rootSize)), humanize.IBytes(uint64(root.GetSize())))
	}
	return err
}

// WriteIdle replaces the root beside the one with the UUID active, and reads it back. The UUIDs come last, so no
// kernel image finds the pair before it is whole.
func (d *Disk) WriteIdle(ctx context.Context, active string, next Root, progress func(done, total int64)) error {
	if err := d.CheckRoom(active, next.Data.Size(), next.Tree.Size()); err != nil {
		return err
	}
	root, tree, _ := d.idle(active) // CheckRoom has found them
	if err := d.copyIn(ctx, []extent{{next.Data, root.GetStart()}, {next.Tree, tree.GetStart()}}, progress); err != nil {
		return err
	}
	root.GUID, tree.GUID = next.UUID, next.TreeUUID
	return d.save(d.partitions())
}

// Built returns the ESP and the root of an image as it was built, without the room that the root has to grow in.
func (d *Disk) Built() (esp *io.SectionReader, built Root, err error) {
	root, tree, err := d.pair("a")
	if err != nil || !d.holdsSystem() {
		return nil, built, fmt.Errorf("%s is not a Berth image", d.Path)
	}
	whole := func(p *gpt.Partition) *io.SectionReader {
		return io.NewSectionReader(d.file, p.GetStart(), p.GetSize())
	}
	rootSize, err := erofsSize(whole(root))
	if err != nil {
		return nil, built, err
	}
	// No block of hashes is all zeros.
	treeSize := tree.GetSize()
	for block := make([]byte, 4096); treeSize > 0; treeSize -= int64(len(block)) {
		if _, err := whole(tree).ReadAt(block, treeSize-int64(len(block))); err != nil {
			return nil, built, fmt.Errorf("read the hash tree: %w", err)
		}
		if !blank(block) {
			break
		}
	}
	return whole(d.named(espName)), Root{
		UUID: root.GUID, TreeUUID: tree.GUID,
		Data: io.NewSectionReader(whole(root), 0, rootSize), Tree: io.NewSectionReader(whole(tree), 0, treeSize),
	}, nil
}
