package main

import (
	"bytes"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// block is also the length of a line, so that no later write can mend a line that was lost.
const block = 4096

func line(number int64) []byte { return fmt.Appendf(nil, "%*d\n", block-1, number) }

// writeLines says how many whole lines a file begins with, and then appends more for good. After each sync it notes their
// number in another file. Any error ends it.
func writeLines(path, notePath string) {
	file, note := must(os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o644)), must(os.OpenFile(notePath, os.O_WRONLY|os.O_CREATE, 0o644))
	check(must(os.Open(filepath.Dir(path))).Sync())
	var count int64
	for got := make([]byte, block); ; count++ {
		if _, err := io.ReadFull(file, got); err == io.EOF || err == io.ErrUnexpectedEOF {
			break
		} else if check(err); !bytes.Equal(got, line(count)) {
			break
		}
	}
	fmt.Println("found", count)
	for ; ; count++ {
		must(file.WriteAt(line(count), count*block))
		// The line spends most of its time on the device and not yet flushed, which is when a server can lose it.
		check(unix.SyncFileRange(int(file.Fd()), count*block, block, unix.SYNC_FILE_RANGE_WRITE_AND_WAIT))
		time.Sleep(20 * time.Millisecond)
		check(file.Sync())
		must(note.WriteAt(fmt.Appendf(nil, "%-20d", count+1), 0))
	}
}

// measureDisk prints how fast a directory's file system is, as JSON.
func measureDisk(dir string) {
	const size = 256 << 20
	file, data := must(os.Create(filepath.Join(dir, "large"))), make([]byte, 1<<20)
	rand.Read(data)
	figures, began := map[string]float64{}, time.Now()
	for range size / len(data) {
		must(file.Write(data))
	}
	check(file.Sync())
	figures["write-MB/s"] = size / 1e6 / time.Since(began).Seconds()

	check(unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED))
	began = time.Now()
	for at := 0; at < size; at += len(data) {
		must(file.ReadAt(data, int64(at)))
	}
	figures["read-MB/s"] = size / 1e6 / time.Since(began).Seconds()

	// The large file's pages may be large too, and each would be written whole.
	small := must(os.Create(filepath.Join(dir, "small")))
	figures["append-ms"] = medianMilliseconds(func(int64) error {
		must(small.Write(data[:block]))
		return small.Sync()
	})
	figures["overwrite-ms"] = medianMilliseconds(func(round int64) error {
		must(small.WriteAt(data[block:2*block], round*block))
		return unix.Fdatasync(int(small.Fd()))
	})
	check(json.NewEncoder(os.Stdout).Encode(figures))
}

func medianMilliseconds(do func(round int64) error) float64 {
	times := make([]float64, 51)
	for round := range times {
		began := time.Now()
		check(do(int64(round)))
		times[round] = time.Since(began).Seconds() * 1000
	}
	slices.Sort(times)
	return times[len(times)/2]
}

func printCapacity(dir string) {
	var disk unix.Statfs_t
	check(unix.Statfs(dir, &disk))
	fmt.Println(int64(disk.Blocks) * disk.Bsize)
}
