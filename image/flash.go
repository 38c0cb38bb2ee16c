package image

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/berth/berth/appliance/config/seedfs"
	"github.com/berth/berth/image/internal/drive"
	"github.com/berth/berth/internal/partitions"
)

// minData is the smallest data partition that the machine makes.
const minData = 1 << 30

// A flashJob writes one image to one disk.
type flashJob struct {
	image, disk string
	seed        map[string][]byte // nil keeps the image's own
	sectorSize  int               // of a file that stands for a disk, or zero
	answers     io.Reader         // nil means yes
	out, log    io.Writer
}

// run makes every check that it can before it asks, and asks before it writes.
func (j flashJob) run(ctx context.Context) error {
	file, err := os.Open(j.image)
	if err != nil {
		return fmt.Errorf("open the image: %w", err)
	}
	defer file.Close()
	from, err := newSource(file)
	if err != nil {
		return err
	}
	c := copier{from: from, log: j.log}
	if j.seed != nil {
		seed, err := seedfs.Build(from.seedSize, j.seed)
		if err != nil {
			return err
		}
		c.patches = []patch{{from.seedStart, seed}}
	}
	disk, err := drive.Open(j.disk)
	if err != nil {
		return err
	}
	defer disk.Close()
	if info, err := disk.Stat(); err == nil && os.SameFile(info, from.info) {
		return fmt.Errorf("%s is the image itself: name the disk to write it to", j.disk)
	}
	if disk.Size < from.size {
		return fmt.Errorf("%s is too small: it has %s and the image needs %s", j.disk, showSize(disk.Size), showSize(from.size))
	}
	if err := j.fitSectors(&c, disk); err != nil {
		return err
	}
	if disk.Size-from.size < minData {
		fmt.Fprintf(j.log, "warning: %s leaves less than %s for data, so the user data must name another disk under install or dataDisk\n", j.disk, showSize(minData))
	}
	if err := j.confirm(ctx, disk); err != nil {
		return err
	}
	c.to, c.diskSize = disk, disk.Size
	if err := c.run(ctx); err != nil {
		return fmt.Errorf("%s is not ready to boot: %w", j.disk, err)
	}
	_, err = fmt.Fprintf(j.out, "Wrote %s to %s and read it back. The disk can be removed.\n", j.image, j.disk)
	return err
}

// fitSectors has the copier convert the image, if the disk's sectors are not the image's.
func (j flashJob) fitSectors(c *copier, disk *drive.Drive) error {
	switch size := cmp.Or(disk.SectorSize, j.sectorSize, c.from.table.LogicalSectorSize); {
	case j.sectorSize != 0 && j.sectorSize != size:
		return fmt.Errorf("%s has sectors of %d bytes: --sector-size is only for a file", j.disk, size)
	case size != partitions.SmallSector && size != partitions.LargeSector:
		return fmt.Errorf("%s has sectors of %d bytes, and the image needs 512 or 4096: flash another disk", j.disk, size)
	case size != c.from.table.LogicalSectorSize:
		table, err := c.from.rescaledTable(size)
		c.patches, c.sectorSize = append(c.patches, table...), size
		return err
	}
	return nil
}

func showSize(bytes int64) string { return humanize.IBytes(uint64(bytes)) }

func (j flashJob) confirm(ctx context.Context, disk *drive.Drive) error {
	if j.answers == nil {
		return nil
	}
	fmt.Fprintf(j.log, "This erases everything on %s (%s). Type yes to go on: ", j.disk, strings.TrimSpace(disk.Model+" "+showSize(disk.Size)))
	// A read from a terminal cannot be interrupted.
	answered := make(chan string, 1)
	go func() {
		line, _ := bufio.NewReader(io.LimitReader(j.answers, 1024)).ReadString('\n')
		answered <- line
	}()
	select {
	case answer := <-answered:
		if strings.EqualFold(strings.TrimSpace(answer), "yes") {
			return nil
		}
	case <-ctx.Done():
	}
	fmt.Fprintln(j.log)
	return errors.New("nothing was written: answer yes, or pass --yes")
}
