import com.sun.management.OperatingSystemMXBean;
import java.lang.management.ManagementFactory;

/** Keeps 40 MB alive while it makes 1.2 GB of garbage, and then prints its memory, its heap and its processors. */
public class Limits {
    public static void main(String[] arguments) {
        byte[][] live = new byte[400][];
        for (int turn = 0; turn < 12_000; turn++) {
            live[turn % live.length] = new byte[100_000];
        }
        var system = (OperatingSystemMXBean) ManagementFactory.getOperatingSystemMXBean();
        Runtime runtime = Runtime.getRuntime();
        System.out.println(system.getTotalMemorySize() + " " + runtime.maxMemory() + " " + runtime.availableProcessors());
    }
}
